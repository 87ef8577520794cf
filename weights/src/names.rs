//! Takes out of a tensor's name what torch's wrappers have put in.
//!
//! DDP's `module.` is the hard one, since a model may call a child so too, and a process may hold
//! nothing but that child. So no process judges it from its own names. It goes only where two sides'
//! names [meet](Surplus::between), and only if more of them then match.

use std::borrow::Cow;
use std::collections::HashSet;

use reshard::{Layout, LocalTensor, Piece};

use crate::description::Description;
use crate::{Result, invalid};

/// Of `torch.compile`, activation checkpointing and the first FSDP. They can stand anywhere.
const ANYWHERE: [&str; 3] = ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];
const DDP: &str = "module.";

/// The name without the wrappers that can't be mistaken.
pub(crate) fn plain(name: &str) -> Cow<'_, str> {
    let is_wrapper = |step: &&str| ANYWHERE.contains(step);
    if !name.contains("_mod") || !name.split('.').any(|step| is_wrapper(&step)) {
        return name.into();
    }
    Vec::from_iter(name.split('.').filter(|step| !is_wrapper(step))).join(".").into()
}

/// What two names that may turn out to match have in common.
pub fn stem(name: &str) -> &str {
    name.trim_start_matches(DDP)
}

/// So many `module.` at the start of each of one side's names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Prefix(usize);

impl Prefix {
    /// What all these names share. It is DDP's only if they are those of a whole model.
    pub(crate) fn of<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let counts = names.map(|name| (name.len() - stem(name).len()) / DDP.len());
        Self(counts.min().unwrap_or(0))
    }

    pub(crate) fn strip(self, name: &str) -> &str {
        (0..self.0).fold(name, |name, _| name.strip_prefix(DDP).unwrap_or(name))
    }

    pub(crate) fn put_before(self, name: &str) -> String {
        DDP.repeat(self.0) + name
    }

    /// Strips its other wrappers too.
    pub(crate) fn strip_piece(self, piece: &mut Piece) {
        let plain = plain(piece.name());
        let name = self.strip(&plain);
        if name.len() < piece.name().len() {
            *piece = piece.clone().renamed(name);
        }
    }

    fn strip_tensor(self, tensor: &LocalTensor) -> Result<LocalTensor> {
        let mut pieces = tensor.pieces().to_vec();
        pieces.iter_mut().for_each(|piece| self.strip_piece(piece));
        LocalTensor::new(self.strip(&plain(tensor.name())), tensor.shape(), pieces).map_err(invalid)
    }

    pub(crate) fn strip_description(self, described: &Description) -> Result<Cow<'_, Description>> {
        if self.0 == 0 {
            return Ok(Cow::Borrowed(described));
        }
        let tensors = described.tensors.iter().map(|tensor| self.strip_tensor(tensor));
        let (tensors, dtypes) = (tensors.collect::<Result<_>>()?, described.dtypes.clone());
        Ok(Cow::Owned(Description { tensors, dtypes }))
    }

    pub(crate) fn strip_layout(self, layout: &Layout) -> Result<Cow<'_, Layout>> {
        let pieces = layout.tensors().iter().flat_map(LocalTensor::pieces).map(Piece::name);
        let mut names = layout.tensors().iter().map(LocalTensor::name).chain(pieces);
        if self.0 == 0 && names.all(|name| matches!(plain(name), Cow::Borrowed(_))) {
            return Ok(Cow::Borrowed(layout));
        }
        let tensors = layout.tensors().iter().map(|tensor| self.strip_tensor(tensor));
        Layout::from_tensors(tensors.collect::<Result<_>>()?).map(Cow::Owned).map_err(invalid)
    }
}

/// What the names that are `wanted`, or those that are `offered`, have more than the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Surplus {
    pub(crate) wanted: Prefix,
    pub(crate) offered: Prefix,
}

impl Surplus {
    /// The least with which most of the wanted names are offered.
    pub(crate) fn between<'a>(
        wanted: impl Iterator<Item = &'a str> + Clone,
        offered: impl Iterator<Item = &'a str> + Clone,
    ) -> Self {
        let most = [Prefix::of(wanted.clone()).0, Prefix::of(offered.clone()).0];
        if most == [0, 0] {
            return Self::default();
        }
        let offered: HashSet<_> = offered.collect();
        let misses = |surplus: &Self| {
            let as_offered = |name| surplus.offered.put_before(surplus.wanted.strip(name));
            wanted.clone().filter(|name| !offered.contains(&*as_offered(name))).count()
        };
        let of_wanted =
            (0..=most[0]).map(|count| Self { wanted: Prefix(count), ..Self::default() });
        let of_offered =
            (1..=most[1]).map(|count| Self { offered: Prefix(count), ..Self::default() });
        of_wanted.chain(of_offered).min_by_key(misses).unwrap_or_default()
    }
}

/// A process's names in the terms of some that are `sought` among them, such as its layout's. Also
/// gives what those must lose in turn.
pub(crate) fn align<'a>(
    names: impl Iterator<Item = &'a str>,
    sought: impl Iterator<Item = &'a str>,
) -> (Vec<Cow<'a, str>>, Prefix) {
    let (mut names, sought) = (Vec::from_iter(names.map(plain)), Vec::from_iter(sought.map(plain)));
    let Surplus { wanted, offered } =
        Surplus::between(sought.iter().map(AsRef::as_ref), names.iter().map(AsRef::as_ref));
    if offered != Prefix::default() {
        names = names.iter().map(|name| offered.strip(name).to_owned().into()).collect();
    }
    (names, wanted)
}

/// A process's names, as a layout with the `sought` ones would have them.
pub fn names_like(names: &[impl AsRef<str>], sought: &[impl AsRef<str>]) -> Vec<String> {
    let (names, lacking) = align(names.iter().map(AsRef::as_ref), sought.iter().map(AsRef::as_ref));
    names.iter().map(|name| lacking.put_before(name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrappers_go_wherever_they_stand() {
        assert_eq!(plain("_orig_mod.module.a._checkpoint_wrapped_module.w"), "module.a.w");
        assert_eq!(plain("my_orig_mod.w"), "my_orig_mod.w");
    }

    #[test]
    fn module_goes_only_if_more_names_then_match() {
        let (model, in_ddp) = (["module.w", "w"], ["module.module.w", "module.w"]);
        for (wanted, offered, surplus) in [
            (&model[..1], &model[..], [0, 0]),
            (&model, &in_ddp, [0, 1]),
            (&in_ddp, &model, [1, 0]),
            (&in_ddp, &in_ddp, [0, 0]),
            (&["w"], &["module.w", "head.w"], [0, 0]),
            (&["w"], &["module.module.w"], [0, 2]),
            (&["module.w"], &["other"], [0, 0]),
        ] {
            let found = Surplus::between(wanted.iter().copied(), offered.iter().copied());
            assert_eq!([found.wanted.0, found.offered.0], surplus, "{wanted:?} {offered:?}");
        }
    }
}
