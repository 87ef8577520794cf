//! A process's tensors, together with what its layout says that they hold.

use std::collections::HashMap;
use std::mem;

use ascend_tensor::{DType, Tensor};
use reshard::{Layout, LocalTensor, Move, Piece};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::copy::is_cast;
use crate::{Result, invalid, names};

/// What a plan needs to know of a process's tensors. Tied ones count as one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Description {
    /// In name order.
    pub tensors: Vec<LocalTensor>,
    /// The dtype of each.
    pub dtypes: Vec<DType>,
}

/// A [`Description`], and where its tensors are in the list that it was made from.
#[derive(Debug)]
pub struct Binding {
    /// What others may be told.
    pub description: Description,
    /// The hash of the description.
    pub fingerprint: u64,
    /// For each tensor of the list, its place in the description.
    places: Vec<Place>,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Own(usize),
    /// Another name for the tensor there.
    Alias(usize),
}

/// The described tensors, borrowed so that each can be written.
#[derive(Debug)]
pub struct Targets<'a> {
    /// In the description's order.
    pub tensors: Vec<&'a mut Tensor>,
    /// A clone keeps its tensor from being written. So these are emptied, and restored on drop.
    clones: Vec<(&'a mut Tensor, usize)>,
}

/// A hash of a value's JSON.
pub(crate) fn hash(value: &impl Serialize) -> u64 {
    XxHash3_64::oneshot(&serde_json::to_vec(value).unwrap_or_default())
}

impl Binding {
    /// A tensor that the layout lacks is the whole of its own name. Tensors over the same memory
    /// are tied. Names lose what [wrappers](names) have added.
    pub fn new(layout: &Layout, named: &[(&str, &Tensor)]) -> Result<Self> {
        let laid_out = layout.tensors().iter().map(LocalTensor::name);
        let (plain, surplus) = names::align(named.iter().map(|(name, _)| *name), laid_out);
        let named = plain.iter().zip(named).map(|(name, (_, tensor))| (&**name, *tensor));
        let (layout, named) = (surplus.strip_layout(layout)?, Vec::from_iter(named));
        let mut order: Vec<usize> = (0..named.len()).collect();
        order.sort_by_key(|&index| named[index].0);
        if let Some(pair) = order.windows(2).find(|pair| named[pair[0]].0 == named[pair[1]].0) {
            let name = named[pair[0]].0;
            return Err(invalid(format!(
                "the name {name:?} is given twice. Give each tensor its own"
            )));
        }
        for local in layout.tensors() {
            let (name, shape) = (local.name(), local.shape());
            let found = order.binary_search_by_key(&name, |&index| named[index].0);
            let problem = match found.map(|place| named[order[place]].1.shape()) {
                Ok(given) if given == shape => continue,
                // Frameworks differ in the shape that they give an empty shard.
                Ok(given) if given.contains(&0) && shape.contains(&0) => continue,
                Ok(given) => format!("that tensor has the shape {given:?}"),
                Err(_) => "there is no tensor of that name".to_owned(),
            };
            return Err(invalid(format!(
                "the layout has {name:?} with the shape {shape:?}, but {problem}. Use the layout \
                 of this model and rank"
            )));
        }

        // Of tied tensors, the first that is in the layout stands for all.
        let mut ties = HashMap::<_, Vec<usize>>::new();
        let memory = |index: usize| {
            let tensor = named[index].1;
            let place = if tensor.is_empty() { Err(index) } else { Ok(address(tensor)) };
            (place, tensor.dtype(), tensor.shape())
        };
        order.iter().for_each(|&index| ties.entry(memory(index)).or_default().push(index));
        for tied in ties.values_mut() {
            tied.sort_by_key(|&index| layout.get(named[index].0).is_none());
        }

        let (mut description, mut places) =
            (Description::default(), vec![Place::Own(0); named.len()]);
        for index in order {
            let ((name, tensor), tied) = (named[index], &ties[&memory(index)]);
            if tied[0] != index {
                continue;
            }
            let (shape, own) = match layout.get(name) {
                Some(local) => (local.shape(), local.pieces().to_vec()),
                None => (tensor.shape(), vec![Piece::of(name, tensor.shape())]),
            };
            let mut pieces = own.clone();
            places[index] = Place::Own(description.tensors.len());
            for &alias in &tied[1..] {
                places[alias] = Place::Alias(description.tensors.len());
                match (layout.get(named[alias].0), &own[..]) {
                    (Some(local), _) => pieces.extend_from_slice(local.pieces()),
                    (None, [piece]) => pieces.push(piece.clone().renamed(named[alias].0)),
                    (None, _) => (),
                }
            }
            description.tensors.push(LocalTensor::new(name, shape, pieces).map_err(invalid)?);
            description.dtypes.push(tensor.dtype());
        }
        Ok(Self { fingerprint: hash(&description), description, places })
    }

    /// For tensors that are yet to be made, and will come in the description's order.
    pub(crate) fn of(description: Description) -> Self {
        let places = (0..description.tensors.len()).map(Place::Own).collect();
        Self { fingerprint: hash(&description), description, places }
    }

    /// Where the description has the tensor at this place of the list.
    pub(crate) fn place_of(&self, index: usize) -> usize {
        let (Place::Own(place) | Place::Alias(place)) = self.places[index];
        place
    }

    /// The described tensors, out of the list that this was made from.
    pub fn sources<'a>(&self, list: impl IntoIterator<Item = &'a Tensor>) -> Vec<&'a Tensor> {
        self.sort(list).0
    }

    /// Like [`sources`](Self::sources), but fails unless each can be overwritten.
    pub fn targets<'a>(
        &self,
        list: impl IntoIterator<Item = &'a mut Tensor>,
    ) -> Result<Targets<'a>> {
        let (tensors, aliases) = self.sort(list);
        let mut targets = Targets { tensors, clones: Vec::new() };
        for (alias, place) in aliases.into_iter().filter(|(alias, _)| !alias.is_writable()) {
            drop(mem::replace(alias, Tensor::zeros(DType::U8, &[0])?));
            targets.clones.push((alias, place));
        }
        let name = |place: usize| self.description.tensors[place].name();
        if let Some(place) = targets.tensors.iter().position(|tensor| !tensor.is_writable()) {
            return Err(invalid(format!(
                "can't overwrite {:?}, which is read-only or has a clone. Drop the clone, or make \
                 the model itself hold a writable tensor",
                name(place)
            )));
        }
        // Tensors over foreign memory can overlap without knowing it.
        let filled = targets.tensors.iter().enumerate().filter(|(_, tensor)| !tensor.is_empty());
        let mut spans: Vec<_> =
            filled.map(|(place, one)| (address(one), one.byte_len(), place)).collect();
        spans.sort_unstable();
        for (&((device, start), length, first), &(next, _, second)) in
            spans.iter().zip(spans.iter().skip(1))
        {
            if next < (device, start + length) {
                let (first, second) = (name(first), name(second));
                return Err(invalid(format!(
                    "{first:?} and {second:?} overlap in memory. Give each its own, or make them \
                     pieces of one tensor"
                )));
            }
        }
        Ok(targets)
    }

    /// The described tensors in order, and the aliases, each with its tensor's place.
    fn sort<T>(&self, list: impl IntoIterator<Item = T>) -> (Vec<T>, Vec<(T, usize)>) {
        let mut own: Vec<Option<T>> = self.description.tensors.iter().map(|_| None).collect();
        let mut aliases = Vec::new();
        for (tensor, place) in list.into_iter().zip(&self.places) {
            match *place {
                Place::Own(place) => own[place] = Some(tensor),
                Place::Alias(place) => aliases.push((tensor, place)),
            }
        }
        (own.into_iter().flatten().collect(), aliases)
    }
}

/// A tensor's device, and its address there.
pub(crate) fn address(tensor: &Tensor) -> (Option<u32>, usize) {
    (tensor.device().map(|device| device.physical_id().0), tensor.as_ptr().addr())
}

impl Description {
    pub(crate) fn pieces(&self) -> impl Iterator<Item = &Piece> + Clone {
        self.tensors.iter().flat_map(LocalTensor::pieces)
    }

    /// Fails unless this target can take a copy whose source has the dtype `sent`. It can if the
    /// dtypes are equal, or if `cast` is the target's.
    pub fn check_dtype(&self, copy: &Move, sent: DType, cast: Option<DType>) -> Result<()> {
        let (tensor, held) = (&self.tensors[copy.to_tensor], self.dtypes[copy.to_tensor]);
        let advice = match is_cast(sent) && is_cast(held) {
            _ if sent == held => return Ok(()),
            true if cast == Some(held) => return Ok(()),
            true => format!("Ask for a cast to {held}"),
            false => {
                "Use one dtype on both sides: only float32, bfloat16 and float16 are cast".into()
            }
        };
        Err(invalid(format!(
            "{} comes as {sent}, but {:?} holds {held}. {advice}",
            tensor.pieces()[copy.piece],
            tensor.name()
        )))
    }
}

impl Drop for Targets<'_> {
    fn drop(&mut self) {
        for (clone, place) in &mut self.clones {
            **clone = self.tensors[*place].clone();
        }
    }
}
