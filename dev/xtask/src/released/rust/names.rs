//! The public paths of a set of crates, through re-exports within and between them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result};
use rustdoc_types::{Crate, Id, Item, ItemEnum, ItemKind};

/// Where an item is defined. Unlike its id, that is the same in every crate's description.
type Definition<'a> = (&'a [String], ItemKind);

pub(super) struct Names<'a> {
    definitions: HashMap<Definition<'a>, (&'a Crate, &'a Item)>,
    first_paths: HashMap<Definition<'a>, String>,
    /// Each module, by every path, with the names in it.
    pub(super) modules: Vec<(String, Vec<&'a str>)>,
    /// Each item once, by its first path.
    pub(super) items: Vec<(String, &'a Crate, &'a Item)>,
}

impl<'a> Names<'a> {
    pub(super) fn of(crates: &'a [Crate]) -> Result<Self> {
        let own_items = |krate: &'a Crate| {
            let items = krate.index.values().filter(|item| item.crate_id == 0);
            items.filter_map(move |item| Some((definition(krate, item.id)?, (krate, item))))
        };
        let definitions = crates.iter().flat_map(own_items).collect();
        let (first_paths, modules, items) = Default::default();
        let mut names = Self { definitions, first_paths, modules, items };
        for krate in crates {
            let root = &krate.index[&krate.root];
            names.walk(root.name.as_deref().context("a crate has no name")?, krate, root)?;
        }
        Ok(names)
    }

    /// A path that a user can write. An item of ours that is private or hidden has none.
    pub(super) fn path(&self, krate: &Crate, id: Id) -> Option<String> {
        let defined = definition(krate, id)?;
        if let Some(path) = self.first_paths.get(&defined) {
            return Some(path.clone());
        }
        // Only definitions are known of other crates, and those are often in private modules.
        let (name, module) = (defined.0.last()?, defined.0.get(1)?);
        match defined.0[0].as_str() {
            "core" | "alloc" | "std" => Some(format!("std::{module}::{name}")),
            "serde_core" => Some(format!("serde::{module}::{name}")),
            krate @ ("bytemuck" | "half") => Some(format!("{krate}::{name}")),
            _ => None,
        }
    }

    fn walk(&mut self, path: &str, krate: &'a Crate, module: &'a Item) -> Result<()> {
        let mut members = self.members(krate, module)?;
        members.sort_by_key(|(name, ..)| *name);
        let mut names: Vec<_> = members.iter().map(|(name, _)| *name).collect();
        names.dedup();
        self.modules.push((path.to_owned(), names));
        for (name, defined) in members {
            let Some(&(krate, item)) = self.definitions.get(&defined) else { continue };
            let path = format!("{path}::{name}");
            if matches!(item.inner, ItemEnum::Module(_)) {
                self.walk(&path, krate, item)?;
            } else if let Entry::Vacant(first) = self.first_paths.entry(defined) {
                first.insert(path.clone());
                self.items.push((path, krate, item));
            }
        }
        Ok(())
    }

    fn members(
        &self,
        krate: &'a Crate,
        module: &'a Item,
    ) -> Result<Vec<(&'a str, Definition<'a>)>> {
        let ItemEnum::Module(module) = &module.inner else { anyhow::bail!("not a module") };
        let mut members = Vec::new();
        for item in module.items.iter().map(|id| &krate.index[id]) {
            let (name, id, is_glob) = match &item.inner {
                ItemEnum::Use(import) => (Some(&import.name), import.id, import.is_glob),
                _ => (item.name.as_ref(), Some(item.id), false),
            };
            let unknown = || format!("cannot find what {name:?} refers to");
            let defined = id.and_then(|id| definition(krate, id)).with_context(unknown)?;
            if is_glob {
                let (krate, module) = self.definitions.get(&defined).with_context(unknown)?;
                members.extend(self.members(krate, module)?);
            } else {
                members.push((name.with_context(unknown)?.as_str(), defined));
            }
        }
        Ok(members)
    }
}

fn definition(krate: &Crate, id: Id) -> Option<Definition<'_>> {
    krate.paths.get(&id).map(|summary| (&summary.path[..], summary.kind))
}
