//! The names that someone may have meant.

use std::collections::BTreeSet;

const MOST: usize = 3;

/// From the nearest. A name that has only gained or lost a prefix goes before all others.
pub(crate) fn nearest<'a>(wanted: &str, known: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let ends_with =
        |long: &str, short| long.strip_suffix(short).is_some_and(|rest| rest.ends_with('.'));
    let rank = |name: &'a str| {
        let is_related = ends_with(name, wanted) || ends_with(wanted, name);
        (!is_related, strsim::levenshtein(wanted, name), name)
    };
    BTreeSet::from_iter(known.map(rank)).into_iter().take(MOST).map(|(.., name)| name).collect()
}
