//! Takes out of a tensor's name what torch's wrappers have put in.

use std::borrow::Cow;

use reshard::{Layout, LocalTensor, Piece};

use crate::{Result, invalid};

/// Of `torch.compile`, activation checkpointing and the first FSDP. They can stand anywhere.
const ANYWHERE: [&str; 3] = ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];
/// Of DDP. A model may call a child so too, so it counts only where every name starts with it.
const AROUND_ALL: &str = "module";

/// What is around one model.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wrappers {
    around_all: usize,
}

fn steps(name: &str) -> impl Iterator<Item = &str> {
    name.split('.').filter(|step| !ANYWHERE.contains(step))
}

fn leading(name: &str) -> usize {
    let modules = name.rsplit_once('.').map_or("", |(modules, _)| modules);
    steps(modules).take_while(|&step| step == AROUND_ALL).count()
}

impl Wrappers {
    pub(crate) fn of<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        Self { around_all: names.map(leading).min().unwrap_or(0) }
    }

    pub(crate) fn has_module(self) -> bool {
        self.around_all > 0
    }

    pub(crate) fn strip(self, name: &str) -> Cow<'_, str> {
        if self.around_all == 0 && !name.contains("_mod") {
            return name.into();
        }
        let plain = Vec::from_iter(steps(name).skip(self.around_all.min(leading(name)))).join(".");
        if plain == name { name.into() } else { plain.into() }
    }

    pub(crate) fn strip_piece(self, piece: &mut Piece) {
        if let Cow::Owned(plain) = self.strip(piece.name()) {
            *piece = piece.clone().renamed(plain);
        }
    }
}

/// One model's names, as the other side knows them.
pub fn plain_names(names: &[impl AsRef<str>]) -> Vec<String> {
    let wrappers = Wrappers::of(names.iter().map(AsRef::as_ref));
    names.iter().map(|name| wrappers.strip(name.as_ref()).into_owned()).collect()
}

/// The layout of a model of so many tensors, inside these wrappers. Its pieces may name another model's.
pub(crate) fn plain_layout(
    layout: &Layout,
    own: Wrappers,
    tensors: usize,
) -> Result<Cow<'_, Layout>> {
    let piece_names = || layout.tensors().iter().flat_map(LocalTensor::pieces).map(Piece::name);
    // Where a layout leaves tensors out, its pieces may be only those of a child called `module`.
    let of_pieces =
        if layout.tensors().len() < tensors { own } else { Wrappers::of(piece_names()) };
    let names = layout.tensors().iter().map(|tensor| own.strip(tensor.name()));
    if names
        .chain(piece_names().map(|name| of_pieces.strip(name)))
        .all(|name| matches!(name, Cow::Borrowed(_)))
    {
        return Ok(Cow::Borrowed(layout));
    }
    let plain = layout.tensors().iter().map(|tensor| {
        let mut pieces = tensor.pieces().to_vec();
        pieces.iter_mut().for_each(|piece| of_pieces.strip_piece(piece));
        LocalTensor::new(own.strip(tensor.name()), tensor.shape(), pieces)
    });
    plain.collect::<Result<_, _>>().and_then(Layout::from_tensors).map(Cow::Owned).map_err(invalid)
}

#[cfg(test)]
mod tests {
    use super::plain_names;

    #[test]
    fn wrappers_go_and_a_child_called_module_stays() {
        let wrapped =
            ["_orig_mod.module.a._checkpoint_wrapped_module.w", "module._orig_mod.module.b"];
        assert_eq!(plain_names(&wrapped), ["a.w", "module.b"]);
        for own in [&["module.w", "head.w"][..], &["module"], &["my_orig_mod.w"]] {
            assert_eq!(plain_names(own), own);
        }
    }
}
