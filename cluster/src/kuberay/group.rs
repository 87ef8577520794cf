//! What one group of pods, the head or some workers, declares to Ray, and how to mend that.
//!
//! A group declares resources in one of three places: in `rayStartParams`, in the `resources` map
//! that newer operators take, or in the flags of its own `ray start`.

use super::command::{self, Start, VARIABLE};
use super::devices::{self, Devices, Mismatch};
use super::flags::{Flag, Flags};
use super::kinds::GPU;
use super::parameters::{self, COUNTS, PARAMETERS, RESOURCES, Route};
use super::resources::{self, Resources, quantity};
use super::review::{Review, quoted};
use super::source::Edit;
use super::yaml::{Entry, Node};
use super::{resource_map, strings};

pub(super) const CPU: &str = "CPU";

pub(super) struct PodGroup<'a> {
    pub(super) node: &'a Node,
    /// For messages, as in "the head group".
    pub(super) name: String,
    pub(super) autoscales: bool,
    pub(super) has_autoscaler_v2: bool,
    /// Whether the cluster's annotations tell the operator to leave each pod's command alone.
    pub(super) is_overwritten: bool,
}

impl<'a> PodGroup<'a> {
    /// Returns all that one pod gives Ray once the manifest is mended, where that can be told.
    pub(super) fn review(&self, review: &mut Review) -> Option<Resources> {
        let pod = self.node.get(&["template", "spec"]);
        let devices = pod.and_then(|pod| Devices::read(review, pod));
        let is_overwritten = self.is_overwritten
            || self.node.get(&["template"]).is_some_and(command::is_overwritten);
        let start = self
            .container()
            .map_or(Start::Shell, |container| command::review(review, container, is_overwritten));

        let declared = self.read_declared(review);
        let compare = |declared: &Resources, autoscales| {
            devices.iter().flat_map(|all| all.compare(&self.name, declared, autoscales)).collect()
        };
        // With a `ray start` of the pod's own, only the autoscaler reads the parameters.
        let is_read = self.autoscales || !matches!(start, Start::Own { .. });
        let mut mismatches: Vec<_> = (declared.as_ref().filter(|_| is_read))
            .map_or_else(Vec::new, |declared| compare(declared, self.autoscales));
        // An unknown script, or Ray's own variable, may declare what the manifest leaves out.
        let overrides =
            self.container().and_then(|c| devices::variable(c, "RAY_OVERRIDE_RESOURCES"));
        let may_declare_more = matches!(start, Start::Unknown) || overrides.is_some();
        if may_declare_more && !self.autoscales {
            mismatches.retain(|mismatch| mismatch.old_name.is_some() || mismatch.remedy.is_none());
        }
        let route = self.choose_route(review, &start, devices.as_ref(), &mismatches);

        let intended = declared.as_ref().map(|declared| match self.map() {
            Some(map) => resource_map::mend(review, map, declared, &mismatches, route),
            None => self.mend_parameters(review, declared, &mismatches, route),
        });
        review.declared.push(declared.as_ref().map(Resources::digest));
        review.intended.push(intended.as_ref().map(Resources::digest));
        for entry in self.node.entries_at(&[PARAMETERS]) {
            // The operator refuses `labels` however they are quoted.
            if ![RESOURCES, "labels"].contains(&entry.name()) {
                parameters::review(review, entry, route);
            }
        }
        for entry in self.map().map(Node::entries).unwrap_or_default() {
            strings::require(review, entry.name(), &entry.value);
        }

        let (mut resources, cpus) = match start {
            Start::Own { at, flags } => {
                let own = self.review_own_start(review, at, &flags, declared.as_ref())?;
                let own_mismatches: Vec<_> = compare(&own, false);
                for Mismatch { message, at: place, .. } in own_mismatches {
                    review.report(place.unwrap_or(at), message, None);
                }
                (own, flags.get("num-cpus").number())
            }
            _ => (intended?, self.cpus()),
        };
        resources.set(CPU, CPU, cpus.unwrap_or(f64::INFINITY));
        devices.iter().for_each(|devices| devices.add_undeclared(&mut resources));
        Some(resources).filter(|_| !may_declare_more)
    }

    fn container(&self) -> Option<&'a Node> {
        self.node.items_at(&["template", "spec", "containers"]).first()
    }

    /// The group's `resources` map, which the operator prefers to the parameters.
    pub(super) fn map(&self) -> Option<&'a Node> {
        self.node.get(&[RESOURCES]).filter(|map| !map.own_entries().is_empty())
    }

    pub(super) fn parameter(&self, name: &str) -> Option<&'a Entry> {
        self.node.get(&[PARAMETERS])?.entry(name)
    }

    /// The CPUs that the operator declares. Without any, Ray counts those of the machine.
    fn cpus(&self) -> Option<f64> {
        let in_map = self.map().and_then(|map| map.entry(CPU).or(map.entry("cpu")));
        let declared = in_map.or(self.parameter("num-cpus")).map(|entry| &entry.value);
        let of_container = |section| self.container()?.get(&["resources", section, "cpu"]);
        let cpus = declared.or(of_container("limits")).or(of_container("requests"))?;
        Some(quantity(cpus.text()?)?.ceil())
    }

    /// What the map or the parameters declare, with `num-gpus` under the name [`GPU`].
    fn read_declared(&self, review: &mut Review) -> Option<Resources> {
        if let Some(map) = self.map() {
            return resource_map::read(review, map);
        }
        let mut declared = match self.parameter(RESOURCES) {
            Some(entry) => parameters::read_resources(review, entry, self.autoscales)?,
            None => Resources::default(),
        };
        if let Some(gpus) = self.node.text_at(&[PARAMETERS, "num-gpus"]) {
            declared.set(GPU, GPU, Flag::Given(gpus).number()?);
        }
        Some(declared)
    }

    /// Where a bare variable cannot carry the parameters, this reports it and brings in a shell.
    fn choose_route(
        &self,
        review: &mut Review,
        start: &Start,
        devices: Option<&Devices>,
        mismatches: &[Mismatch],
    ) -> Route {
        let (at, to_shell) = match start {
            Start::Shell => return Route::Shell,
            Start::Own { .. } | Start::Unknown => return Route::Unknown,
            Start::Bare { at, to_shell } => (*at, to_shell),
        };
        // The operator puts quotes around the JSON that it writes, and the autoscaler needs them.
        let gains_resources = mismatches.iter().filter_map(|m| m.remedy).any(|(n, _)| n != GPU);
        let has_quoted_resources = devices.is_some_and(Devices::has_custom_limit)
            || match self.map() {
                Some(map) => {
                    gains_resources || map.entries().into_iter().any(resource_map::is_custom)
                }
                None => self.autoscales && (gains_resources || self.parameter(RESOURCES).is_some()),
            };
        let entries = self.node.entries_at(&[PARAMETERS]);
        let name = match entries.iter().find(|entry| parameters::needs_shell(entry)) {
            Some(entry) => entry.name(),
            None if has_quoted_resources => RESOURCES,
            None => return Route::Bare,
        };
        let message = format!(
            "a bare ${VARIABLE} is split at spaces and keeps its quotes, so `ray start` cannot \
             read `{name}`. Write eval \"${VARIABLE}\""
        );
        let is_harmless = !entries.iter().any(|entry| parameters::needs_no_shell(entry));
        match review.report_change(at, &message, to_shell.clone().filter(|_| is_harmless)) {
            true => Route::Shell,
            false => Route::Unknown,
        }
    }

    /// Reports the faults of `num-gpus` and the `resources` string. Returns what they will declare.
    fn mend_parameters(
        &self,
        review: &mut Review,
        declared: &Resources,
        mismatches: &[Mismatch],
        route: Route,
    ) -> Resources {
        let entry = self.parameter(RESOURCES);
        let without_gpus = |resources: &Resources| {
            Resources(resources.0.iter().filter(|(name, _)| name != GPU).cloned().collect())
        };
        let write = |review: &Review, resources: &Resources| {
            let value = match route {
                Route::Shell => without_gpus(resources).to_parameter()?,
                Route::Bare => without_gpus(resources).to_bare_parameter()?,
                Route::Unknown => return None,
            };
            match entry {
                Some(entry) => review.replace(entry, value),
                None => self.add_resources(review, &value),
            }
        };
        let is_about_gpus = |mismatch: &&Mismatch| {
            mismatch.old_name.as_deref().or(mismatch.remedy.map(|(name, _)| name)) == Some(GPU)
        };
        let (of_gpus, of_string): (Vec<_>, Vec<_>) = mismatches.iter().partition(is_about_gpus);

        // One edit of the string makes all of its changes, or none.
        let mut intended = declared.clone();
        of_string.iter().for_each(|mismatch| mismatch.apply(&mut intended));
        for Mismatch { message, at, remedy, .. } in of_string {
            let at = at.or(entry.map(Entry::at)).unwrap_or(self.node.span.start);
            let edit = remedy.and_then(|_| write(review, &intended));
            if !review.report_change(at, message, edit) && remedy.is_some() {
                intended = declared.clone();
            }
        }
        if let Some(entry) = entry
            && let Some(problem) = parameters::quoting_problem(entry, route, self.autoscales)
        {
            let advice = match without_gpus(declared).to_parameter() {
                Some(value) => format!("Write it as {value}"),
                None => "Use names without quotes or backslashes".to_owned(),
            };
            review.report(entry.at(), format!("{problem}. {advice}"), write(review, &intended));
        }

        for mismatch in of_gpus {
            let entry = self.parameter("num-gpus");
            let at = mismatch.at.or(entry.map(|entry| entry.key.span.start));
            let edit = (entry.zip(mismatch.remedy).filter(|_| route != Route::Unknown))
                .and_then(|(entry, (_, count))| review.replace(entry, quoted(&count.to_string())));
            if review.report_change(at.unwrap_or(self.node.span.start), &mismatch.message, edit) {
                mismatch.apply(&mut intended);
            }
        }
        intended
    }

    fn add_resources(&self, review: &Review, value: &str) -> Option<Edit> {
        let new_map = format!("{{{}: {value}}}", review.key_for(self.node, RESOURCES));
        match self.node.entry(PARAMETERS) {
            Some(entry) if entry.value.is_null() => review.replace(entry, new_map),
            Some(entry) => review.insert(&entry.value, RESOURCES, value),
            None => review.insert(self.node, PARAMETERS, &new_map),
        }
    }

    /// Returns what the flags declare. It returns nothing if they leave that open, or if it reports
    /// that they are broken or drop some of what the group declares.
    fn review_own_start(
        &self,
        review: &mut Review,
        at: usize,
        flags: &Flags,
        declared: Option<&Resources>,
    ) -> Option<Resources> {
        let mut own = match flags.get(RESOURCES) {
            Flag::Given(value) => resources::through_shell(value, false)
                .and_then(|own| own.refusal().map_or(Ok(own), Err))
                .map_err(|problem| review.report(at, format!("in --resources, {problem}"), None))
                .ok()?,
            Flag::Absent => Resources::default(),
            Flag::Unknown => return None,
        };
        if flags.get("num-gpus") != Flag::Absent {
            own.set(GPU, GPU, flags.get("num-gpus").number()?);
        }

        let own_amounts = own.by_name();
        let lost_resources = (declared.iter().flat_map(|declared| &declared.0))
            .filter(|(name, amount)| own_amounts.get(name.as_str()).unwrap_or(&0.0) != amount)
            .map(|(name, _)| name.as_str());
        let lost_counts = COUNTS.into_iter().filter(|&name| {
            let is_set = self.node.get(&[PARAMETERS, name]).is_some();
            name != "num-gpus" && is_set && flags.get(name) == Flag::Absent
        });
        let lost = Vec::from_iter(lost_resources.chain(lost_counts));
        if lost.is_empty() {
            return Some(own);
        }
        let message = format!(
            "{} runs a `ray start` of its own, so the operator drops rayStartParams and Ray does \
             not get the declared {}. Add the flags to this command, or run eval \"${VARIABLE}\" \
             in its place",
            self.name,
            lost.join(", ")
        );
        review.report(at, message, None);
        None
    }
}
