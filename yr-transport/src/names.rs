use std::collections::HashSet;
use std::sync::OnceLock;

use crate::{ErrorKind, Result};

/// The names of an object's tensors, in one allocation.
#[derive(Clone, Debug, Default)]
pub(crate) struct Names {
    text: String,
    ends: Vec<usize>,
    /// Indices in name order, made by the first look-up.
    sorted: OnceLock<Vec<usize>>,
}

impl Names {
    /// A tensor without a name is called by its position.
    pub(crate) fn unique<'a>(given: impl Iterator<Item = Option<&'a str>>) -> Result<Self> {
        let (mut names, mut any_given) = (Self::default(), false);
        names.ends.reserve(given.size_hint().0);
        for (index, name) in given.enumerate() {
            any_given |= name.is_some();
            names.text.push_str(name.unwrap_or(itoa::Buffer::new().format(index)));
            names.ends.push(names.text.len());
        }
        if any_given && let Some(name) = first_repeat(names.iter()) {
            let message = format!("the name {name:?} is given twice. Give each tensor its own");
            return Err(ErrorKind::InvalidInput.because(message));
        }
        Ok(names)
    }

    /// Names that lie end to end in `bytes`, unless one is not UTF-8.
    pub(crate) fn from_bytes(bytes: Vec<u8>, ends: Vec<usize>) -> Option<Self> {
        let text = String::from_utf8(bytes).ok()?;
        let is_cut_well = ends.iter().all(|&end| text.is_char_boundary(end));
        is_cut_well.then(|| Self { text, ends, sorted: OnceLock::new() })
    }

    pub(crate) fn push(&mut self, name: &str) {
        self.text.push_str(name);
        self.ends.push(self.text.len());
        self.sorted.take();
    }

    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(crate) fn byte_len(&self) -> usize {
        self.text.len()
    }

    #[inline]
    pub(crate) fn at(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.text[start..self.ends[index]]
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        (0..self.len()).map(|index| self.at(index))
    }

    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        let sorted = self.sorted.get_or_init(|| {
            let mut indices: Vec<usize> = (0..self.len()).collect();
            indices.sort_by_key(|&index| self.at(index));
            indices
        });
        let found = sorted.binary_search_by_key(&name, |&index| self.at(index));
        found.ok().map(|place| sorted[place])
    }

    /// The position of each of `wanted`, or of all.
    pub(crate) fn select(&self, wanted: Option<&Self>) -> Result<Vec<usize>> {
        let Some(wanted) = wanted else { return Ok((0..self.len()).collect()) };
        wanted.iter().map(|name| self.find(name)).collect()
    }

    /// The position of a name that a caller has asked for.
    pub(crate) fn find(&self, name: &str) -> Result<usize> {
        self.position(name).ok_or_else(|| {
            let (count, some): (_, Vec<_>) = (self.len(), self.iter().take(3).collect());
            ErrorKind::InvalidInput.because(format!(
                "the object has no tensor {name:?}. Ask for one of its {count}, such as {some:?}"
            ))
        })
    }
}

/// The first text that occurs twice. Every get runs this, so it skips hashing for texts in
/// ascending order, as the names of a list or of a sorted map are.
pub(crate) fn first_repeat<'a>(
    mut texts: impl ExactSizeIterator<Item = &'a str> + Clone,
) -> Option<&'a str> {
    // Names are short, so this is quicker than a call of `memcmp`.
    let is_less = |a: &&str, b: &&str| a.bytes().lt(b.bytes());
    let counts_up = |a: &&str, b: &&str| a.len() < b.len() || a.len() == b.len() && is_less(a, b);
    if texts.clone().is_sorted_by(counts_up) || texts.clone().is_sorted_by(is_less) {
        return None;
    }
    let mut seen =
        HashSet::with_capacity_and_hasher(texts.len(), foldhash::fast::RandomState::default());
    texts.find(|text| !seen.insert(*text))
}

impl PartialEq for Names {
    fn eq(&self, other: &Self) -> bool {
        (&self.text, &self.ends) == (&other.text, &other.ends)
    }
}

impl Eq for Names {}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn a_repeat_is_found_in_any_order(mut names in vec("[ab]{0,3}", 0..6), order in 0..3) {
            match order {
                0 => names.sort(),
                1 => names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b))),
                _ => (),
            }
            let are_distinct = names.iter().collect::<HashSet<_>>().len() == names.len();
            assert_eq!(first_repeat(names.iter().map(String::as_str)).is_none(), are_distinct);
        }
    }

    #[test]
    fn a_character_may_not_span_two_names() {
        assert!(Names::from_bytes("é".into(), vec![0, 2]).is_some());
        assert!(Names::from_bytes("é".into(), vec![1, 2]).is_none());
    }
}
