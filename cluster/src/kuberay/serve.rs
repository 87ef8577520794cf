//! The resources that a RayService asks for in `serveConfigV2`, a string with YAML of its own.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;

use super::capacity::{Capacity, Shortfall};
use super::group::CPU;
use super::kinds::GPU;
use super::resources::{MOST_NAMES, Resources};
use super::review::{Allowance, Review};
use super::source::Edit;
use super::yaml::{self, Entry, Node, number};

/// `capacity` is `None` where the manifest does not tell what the cluster has.
pub(super) fn review(review: &mut Review, service: &Node, capacity: Option<&Capacity>) {
    let Some(entry) = service.entry("serveConfigV2") else { return };
    let Some(text) = entry.value.text() else {
        let message = "Kubernetes wants a string for serveConfigV2. Write `serveConfigV2: |`";
        return review.report(entry.at(), message.to_owned(), None);
    };
    let stream = match yaml::parse(text, review.nodes) {
        Ok(stream) => stream,
        Err(error) => {
            let line = text.bytes().take(error.at).filter(|&byte| byte == b'\n').count() + 1;
            let message = format!("in line {line} of serveConfigV2, {}", error.problem);
            return review.report(entry.at(), message, None);
        }
    };
    if let Some(capacity) = capacity
        && review.spend(Allowance::Expansion, stream.expansion)
    {
        let config =
            Config { text, span: entry.value.span.clone(), capacity, colons: OnceCell::new() };
        stream.documents.iter().for_each(|root| config.review_below(review, root));
    }
}

/// Resources that one pod must have, each with the key that asks for it.
#[derive(Clone, Default)]
struct Bundle<'a>(Vec<(&'a str, f64, &'a Node)>);

impl<'a> Bundle<'a> {
    /// A map of resources. A bundle of an LLM may hold the custom ones in a map of their own.
    fn read(map: &'a Node) -> Self {
        let entries = map.entries().into_iter().chain(map.entries_at(&["resources"]));
        let amounts = entries.filter_map(|Entry { key, value }| {
            Some((key.plain().or(key.text())?, number(value.text()?)?, key))
        });
        Self(amounts.take(MOST_NAMES).collect())
    }

    /// What the actor of a deployment's replica asks for.
    fn of_actor(deployment: &'a Node) -> Self {
        let Some(options) = deployment.get(&["ray_actor_options"]) else { return Self::default() };
        let mut bundle = options.get(&["resources"]).map(Self::read).unwrap_or_default();
        for (name, field) in [(GPU, "num_gpus"), (CPU, "num_cpus")] {
            let count = options.number_at(&[field]).zip(options.entry(field));
            bundle.0.extend(count.map(|(count, entry)| (name, count, &entry.key)));
        }
        bundle
    }

    /// Adds `count` of another bundle.
    fn add(&mut self, other: Self, count: f64) {
        self.0.extend(other.0.into_iter().map(|(name, amount, key)| (name, amount * count, key)));
    }

    fn sum(&self) -> Resources {
        let mut sums = BTreeMap::<_, f64>::new();
        self.0.iter().for_each(|&(name, amount, _)| *sums.entry(name).or_default() += amount);
        Resources(sums.into_iter().map(|(name, sum)| (name.to_owned(), sum)).collect())
    }
}

struct Config<'a> {
    text: &'a str,
    /// Where the string is written in the manifest.
    span: Range<usize>,
    capacity: &'a Capacity,
    /// The offsets of the colons in the string, and in the manifest's spelling of it.
    colons: OnceCell<[Vec<u32>; 2]>,
}

impl Config<'_> {
    /// Builders of applications nest their deployments in many ways, so this looks everywhere.
    fn review_below(&self, review: &mut Review, node: &Node) {
        node.items().iter().for_each(|item| self.review_below(review, item));
        if node.entry("model_loading_config").is_some() {
            return self.review_llm(review, node);
        } else if node.is_map() && node.number_at(&["num_replicas"]) != Some(0.0) {
            // The actor runs inside the first bundle, so it adds nothing to their sum.
            self.fits_one_pod(review, &Bundle::of_actor(node));
            let bundles = node.items_at(&["placement_group_bundles"]).iter().map(Bundle::read);
            let strategy = node.text_at(&["placement_group_strategy"]);
            self.review_placement(review, bundles.map(|bundle| (bundle, 1.0)), strategy);
        }
        for entry in node.entries() {
            if !["user_config", "runtime_env"].contains(&entry.name()) {
                self.review_below(review, &entry.value);
            }
        }
    }

    /// Ray Serve LLM asks for one bundle for each rank of the engine, and adds the replica's actor
    /// to the first.
    fn review_llm(&self, review: &mut Review, llm: &Node) {
        let ranks = ["tensor_parallel_size", "pipeline_parallel_size"]
            .map(|key| llm.number_at(&["engine_kwargs", key]).unwrap_or(1.0));
        let ranks = ranks.iter().product::<f64>();
        let actor = llm.get(&["deployment_config"]).map(Bundle::of_actor).unwrap_or_default();
        let listed = llm.items_at(&["placement_group_config", "bundles"]);
        // `resources_per_bundle` is the name in older versions of Ray.
        let per_rank = llm.get(&["placement_group_config", "bundle_per_worker"]);
        let per_rank = per_rank.or(llm.get(&["resources_per_bundle"])).map(Bundle::read);
        let names_hardware = actor.0.iter().any(|&(name, ..)| ![GPU, CPU].contains(&name))
            || llm.get(&["accelerator_config"]).is_some()
            || llm.is_true_at(&["use_cpu"])
            || llm.text_at(&["accelerator_type"]).is_some_and(|name| name.starts_with("TPU"));
        let default =
            llm.entry("model_loading_config").filter(|_| listed.is_empty() && !names_hardware);
        let per_rank = per_rank.or(default.map(|entry| Bundle(vec![(GPU, 1.0, &entry.key)])));

        let mut first = actor;
        first.add(per_rank.clone().or(listed.first().map(Bundle::read)).unwrap_or_default(), 1.0);
        let listed = listed.iter().skip(1).filter(|_| per_rank.is_none()).map(Bundle::read);
        let rest =
            listed.map(|bundle| (bundle, 1.0)).chain(per_rank.clone().map(|b| (b, ranks - 1.0)));
        let strategy = llm.text_at(&["placement_group_config", "strategy"]);
        self.review_placement(review, [(first, 1.0)].into_iter().chain(rest), strategy);
    }

    /// Checks a placement group, given as its bundles and how many there are of each.
    fn review_placement<'a>(
        &self,
        review: &mut Review,
        bundles: impl Iterator<Item = (Bundle<'a>, f64)>,
        strategy: Option<&str>,
    ) {
        let (mut all, mut each_fits) = (Bundle::default(), true);
        for (bundle, count) in bundles.filter(|&(_, count)| count > 0.0) {
            each_fits &= self.fits_one_pod(review, &bundle);
            all.add(bundle, count);
        }
        if each_fits && strategy == Some("STRICT_PACK") {
            self.fits_one_pod(review, &all);
        } else if each_fits && let Some(shortfall) = self.capacity.in_all_pods(&all.sum()) {
            self.report(review, &all, &shortfall);
        }
    }

    fn fits_one_pod(&self, review: &mut Review, bundle: &Bundle) -> bool {
        let shortfalls = self.capacity.in_one_pod(review, &bundle.sum());
        shortfalls.iter().for_each(|shortfall| self.report(review, bundle, shortfall));
        shortfalls.is_empty()
    }

    fn report(&self, review: &mut Review, bundle: &Bundle, shortfall: &Shortfall) {
        let key = bundle.0.iter().find(|(name, ..)| *name == shortfall.name);
        let range = key.and_then(|(.., key)| self.locate(review, key));
        let edit = (range.clone().zip(shortfall.declared_as))
            .map(|(range, name)| Edit { range, text: name.to_owned() });
        let at = range.map_or(self.span.start, |range| range.start);
        review.report_change(at, &shortfall.message, edit);
    }

    /// Where a key of the string's YAML is in the manifest. Quoting and folding move the text, but
    /// keep its colons, so this finds the key by the colon that follows it.
    fn locate(&self, review: &Review, key: &Node) -> Option<Range<usize>> {
        let written = &review.text[self.span.clone()];
        let [in_string, in_manifest] = self.colons.get_or_init(|| {
            [self.text, written]
                .map(|text| text.match_indices(':').map(|(at, _)| at as u32).collect())
        });
        // Count from the end, since a comment after a block's `|` may have colons too.
        let later = in_string.len() - in_string.partition_point(|&at| (at as usize) < key.span.end);
        let index = in_manifest.len().checked_sub(later)?;
        let end = *in_manifest.get(index)? as usize;
        let start = index.checked_sub(1).map_or(0, |previous| in_manifest[previous] as usize);
        let name = key.plain().or(key.text())?;
        let at = self.span.start + start + written[start..end].rfind(name)?;
        Some(at..at + name.len())
    }
}
