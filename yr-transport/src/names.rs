use std::collections::HashSet;
use std::fmt::Write;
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
        for (index, name) in given.enumerate() {
            any_given |= name.is_some();
            match name {
                Some(name) => names.text.push_str(name),
                None => drop(write!(names.text, "{index}")),
            }
            names.ends.push(names.text.len());
        }
        if any_given && let Some(name) = first_repeat(names.iter()) {
            let message = format!("the name {name:?} is given twice. Give each tensor its own");
            return Err(ErrorKind::InvalidInput.because(message));
        }
        Ok(names)
    }

    pub(crate) fn push(&mut self, name: &str) {
        self.text.push_str(name);
        self.ends.push(self.text.len());
        self.sorted.take();
    }

    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(crate) fn at(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.text[start..self.ends[index]]
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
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
        let lacking = |name| {
            let (count, some): (_, Vec<_>) = (self.len(), self.iter().take(3).collect());
            ErrorKind::InvalidInput.because(format!(
                "the object has no tensor {name:?}. Ask for one of its {count}, such as {some:?}"
            ))
        };
        wanted.iter().map(|name| self.position(name).ok_or_else(|| lacking(name))).collect()
    }
}

/// Every get runs this, so it has a quicker hash than the standard one.
pub(crate) fn first_repeat<'a>(
    mut texts: impl ExactSizeIterator<Item = &'a str>,
) -> Option<&'a str> {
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
