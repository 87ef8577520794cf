//! Finds out whether a type can hold a marked newtype, without having a value of it.
//!
//! A `Deserialize` impl asks for the parts of its type one by one. So it is run once for each path
//! from the type to a leaf, and stopped there. Where that can't tell, the answer is yes.

use std::any::type_name;
use std::fmt::Display;
use std::iter;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::de::value::{BorrowedStrDeserializer, SeqDeserializer};
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, IntoDeserializer, MapAccess,
    SeqAccess, VariantAccess, Visitor,
};

const MOST_PATHS: usize = 10_000;

pub(crate) fn may_hold<T: DeserializeOwned>(mark: &'static str) -> bool {
    let mut walk = Walk { mark, choices: Vec::new(), ancestors: Vec::new() };
    for _ in 0..MOST_PATHS {
        walk.ancestors.clear();
        let end = catch_unwind(AssertUnwindSafe(|| T::deserialize(&mut walk).err()));
        if !matches!(end, Ok(Some(End::Plain))) {
            return true;
        }
        while walk.choices.pop_if(|(choice, count)| *choice + 1 == *count).is_some() {}
        let Some((choice, _)) = walk.choices.last_mut() else { return false };
        *choice += 1;
    }
    true
}

/// How a path ends.
#[derive(Debug, thiserror::Error)]
#[error("only the type was looked at")]
enum End {
    Plain,
    MarkedOrUnknown,
}

impl de::Error for End {
    fn custom<T: Display>(_: T) -> Self {
        Self::MarkedOrUnknown
    }
}

struct Walk {
    mark: &'static str,
    /// At each level of the path: the part that it takes, and how many there are.
    choices: Vec<(usize, usize)>,
    /// The visitor of each level so far.
    ancestors: Vec<&'static str>,
}

impl Walk {
    /// Enters one of `count` parts, unless the type contains itself and is being walked already.
    fn enter<V>(&mut self, count: usize) -> Result<Part<'_>, End> {
        if count == 0 || self.ancestors.contains(&type_name::<V>()) {
            return Err(End::Plain);
        }
        let level = self.ancestors.len();
        self.ancestors.push(type_name::<V>());
        if level == self.choices.len() {
            self.choices.push((0, count));
        }
        Ok(Part { place: self.choices[level].0, walk: self, name: None })
    }

    fn enter_named<V>(&mut self, names: &'static [&'static str]) -> Result<Part<'_>, End> {
        let part = self.enter::<V>(names.len())?;
        Ok(Part { name: Some(names[part.place]), ..part })
    }
}

macro_rules! leaves {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, _: V) -> Result<V::Value, End> {
            Err(End::Plain)
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Walk {
    type Error = End;

    leaves! {
        deserialize_bool deserialize_char deserialize_f32 deserialize_f64 deserialize_unit
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
        deserialize_str deserialize_string deserialize_bytes deserialize_byte_buf
    }
    serde::forward_to_deserialize_any!(identifier ignored_any);

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, End> {
        Err(End::MarkedOrUnknown)
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, _: V) -> Result<V::Value, End> {
        Err(End::Plain)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, End> {
        visitor.visit_some(self.enter::<V>(1)?.walk)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value, End> {
        if name == self.mark {
            return Err(End::MarkedOrUnknown);
        }
        visitor.visit_newtype_struct(self.enter::<V>(1)?.walk)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, End> {
        self.deserialize_tuple(1, visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, count: usize, visitor: V) -> Result<V::Value, End> {
        visitor.visit_seq(self.enter::<V>(count)?)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        count: usize,
        visitor: V,
    ) -> Result<V::Value, End> {
        self.deserialize_tuple(count, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, End> {
        visitor.visit_map(self.enter::<V>(2)?)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, End> {
        visitor.visit_map(self.enter_named::<V>(fields)?)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, End> {
        visitor.visit_enum(self.enter_named::<V>(variants)?)
    }
}

/// Leads a visitor to one part. Without a name, that takes a [`Filler`] for each part before it.
struct Part<'a> {
    walk: &'a mut Walk,
    place: usize,
    name: Option<&'static str>,
}

impl Part<'_> {
    fn next<'de, S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, End> {
        if let Some(name) = self.name {
            return seed.deserialize(BorrowedStrDeserializer::new(name));
        }
        let Some(left) = self.place.checked_sub(1) else {
            return seed.deserialize(&mut *self.walk);
        };
        self.place = left;
        seed.deserialize(Filler)
    }
}

impl<'de> SeqAccess<'de> for Part<'_> {
    type Error = End;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, End> {
        self.next(seed).map(Some)
    }
}

impl<'de> MapAccess<'de> for Part<'_> {
    type Error = End;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, End> {
        self.next(seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, End> {
        seed.deserialize(&mut *self.walk)
    }
}

impl<'de> EnumAccess<'de> for Part<'_> {
    type Error = End;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(mut self, seed: S) -> Result<(S::Value, Self), End> {
        Ok((self.next(seed)?, self))
    }
}

impl<'de> VariantAccess<'de> for Part<'_> {
    type Error = End;

    fn unit_variant(self) -> Result<(), End> {
        Err(End::Plain)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, End> {
        seed.deserialize(self.walk)
    }

    fn tuple_variant<V: Visitor<'de>>(self, count: usize, visitor: V) -> Result<V::Value, End> {
        self.walk.deserialize_tuple(count, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, End> {
        self.walk.deserialize_struct("", fields, visitor)
    }
}

/// Gives a number or an empty value. It makes none of the user's own types.
#[derive(Clone)]
struct Filler;

macro_rules! fillers {
    ($($($method:ident)* => |$visitor:ident| $value:expr,)*) => {$($(
        fn $method<V: Visitor<'de>>(self, $visitor: V) -> Result<V::Value, End> {
            $value
        }
    )*)*};
}

impl<'de> Deserializer<'de> for Filler {
    type Error = End;

    fillers! {
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
        deserialize_f32 deserialize_f64 => |visitor| visitor.visit_u8(1),
        deserialize_str deserialize_string => |visitor| visitor.visit_str(""),
        deserialize_bool => |visitor| visitor.visit_bool(false),
        deserialize_unit deserialize_option => |visitor| visitor.visit_unit(),
        deserialize_seq => |visitor| Filler.deserialize_tuple(0, visitor),
        deserialize_any => |_visitor| Err(End::MarkedOrUnknown),
    }
    serde::forward_to_deserialize_any! {
        char bytes byte_buf unit_struct newtype_struct tuple_struct map struct enum identifier
        ignored_any
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, count: usize, visitor: V) -> Result<V::Value, End> {
        visitor.visit_seq(SeqDeserializer::new(iter::repeat_n(Self, count)))
    }
}

impl IntoDeserializer<'_, End> for Filler {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[cfg(test)]
#[allow(dead_code)]
mod tests {
    use std::collections::BTreeMap;
    use std::time::Duration;

    use serde::Deserialize;

    use super::*;

    #[derive(Deserialize)]
    struct Marked(u8);

    #[derive(Deserialize)]
    enum Tree<T> {
        Empty,
        Pair(u8, String),
        Fork { children: Vec<Tree<T>>, wait: Duration },
        Leaf(Option<T>),
    }

    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Only(Marked),
    }

    fn holds<T: DeserializeOwned>() -> bool {
        may_hold::<T>("Marked")
    }

    #[test]
    fn a_mark_is_found_wherever_it_is() {
        assert!(holds::<Marked>() && holds::<Tree<Marked>>() && holds::<Tree<Tree<Marked>>>());
        assert!(holds::<(u8, String, Vec<u8>, Option<u8>, Marked)>() && holds::<[Marked; 2]>());
        assert!(holds::<BTreeMap<String, Vec<Marked>>>() && holds::<Result<u8, Marked>>());
        assert!(holds::<Untagged>() && holds::<(Duration, Marked)>());
    }

    #[test]
    fn plain_types_are_known_as_such() {
        assert!(!holds::<()>() && !holds::<Vec<u8>>() && !holds::<Tree<Tree<f32>>>());
        assert!(!holds::<(f64, bool, Option<u8>, Duration)>() && !holds::<[u8; 32]>());
        assert!(!holds::<BTreeMap<String, Vec<std::net::SocketAddr>>>());
    }
}
