//! The accelerators that a job or a service asks for, against those that its cluster declares.

use super::curly;
use super::group::Offer;
use super::limits::{UNDERIVED, is_accelerator_name};
use super::resources::{Resources, amount};
use super::review::{Review, quoted};
use super::source::Edit;
use super::yaml::{self, Entry, Node};
use crate::accelerators::Accelerator;

/// `offers` is `None` where the cluster is not in the manifest.
pub(super) fn review(review: &mut Review, work: &Node, offers: Option<&[Offer]>) {
    let entry = |key| work.entry(key).filter(|entry| !entry.value.is_null());
    if let Some(entry) = entry("entrypointResources").filter(|entry| entry.value.text() != Some(""))
    {
        review_entrypoint(review, entry, offers);
    }
    if let Some(entry) = entry("serveConfigV2") {
        review_serve_config(review, entry, offers);
    }
}

/// Plain JSON: the operator quotes this one for the shell by itself.
fn review_entrypoint(review: &mut Review, entry: &Entry, offers: Option<&[Offer]>) {
    let value = &entry.value;
    review.mark_judged(value);
    let strict = value.plain().or(value.text()).and_then(Resources::from_json);
    let problem = match value.text() {
        Some(text) if text.contains(curly::is_quote) => curly::PROBLEM,
        _ => "entrypointResources must be a string that holds only a JSON map of numbers",
    };
    let Some(asked) = Resources::meant_by(value).or(strict.clone()) else {
        return review.report(
            entry.at(),
            format!(r#"{problem}. Write it like '{{"NPU": 1}}'"#),
            None,
        );
    };

    let unmet = asked.0.iter().filter_map(|(name, amount)| Unmet::find(name, *amount, offers?));
    let unmet = Vec::from_iter(unmet);
    let mut meant = asked.clone();
    for Unmet { name, amount, declared_as, .. } in &unmet {
        meant.set(name, declared_as.unwrap_or(name), *amount);
    }
    for Unmet { message, declared_as, .. } in &unmet {
        let edit = declared_as.and_then(|_| review.replace(entry, quoted(&meant.to_json())));
        review.report_change(entry.at(), message, edit);
    }
    if strict.is_none() {
        let value = quoted(&asked.to_json());
        let message = format!("{problem}. Write it as {value}");
        review.report(entry.at(), message, review.replace(entry, value));
    }
}

/// A string that holds YAML of its own.
fn review_serve_config(review: &mut Review, entry: &Entry, offers: Option<&[Offer]>) {
    let Some(text) = entry.value.text() else { return };
    let config = match yaml::parse(text) {
        Ok(config) => config,
        Err(error) => {
            let line = text.bytes().take(error.at).filter(|&byte| byte == b'\n').count() + 1;
            let message = format!("in line {line} of serveConfigV2, {}", error.problem);
            return review.report(entry.at(), message, None);
        }
    };
    review.expansion += config.expansion;
    if review.expansion > yaml::MOST_EXPANSION {
        let message = "the aliases in serveConfigV2 expand too far to check. Nest fewer aliases";
        return review.report(entry.at(), message.to_owned(), None);
    }
    let span = entry.value.span.clone();
    let written = &review.text[span.clone()];
    let applications = config.documents.iter().flat_map(|root| root.items_at(&["applications"]));
    for deployment in applications.flat_map(|application| application.items_at(&["deployments"])) {
        let actor = deployment.get(&["ray_actor_options", "resources"]);
        let bundles = deployment.items_at(&["placement_group_bundles"]);
        for Entry { key, value } in actor.into_iter().chain(bundles).flat_map(Node::entries) {
            let name = key.plain().or(key.text()).unwrap_or_default();
            let asked = value.text().and_then(amount).zip(offers);
            let Some(unmet) = asked.and_then(|(amount, offers)| Unmet::find(name, amount, offers))
            else {
                continue;
            };
            // However the string is quoted or folded, the name's nth use in it is its nth in the file.
            let earlier = text[..key.span.start].matches(name).count();
            let at = written.match_indices(name).nth(earlier).map(|(at, _)| span.start + at);
            let edit = at.zip(unmet.declared_as).map(|(at, new_name)| Edit {
                range: at..at + name.len(),
                text: new_name.to_owned(),
            });
            review.report_change(at.unwrap_or(entry.at()), &unmet.message, edit);
        }
    }
}

/// A request that no pod can meet.
struct Unmet<'a> {
    name: &'a str,
    amount: f64,
    /// The name that would meet it.
    declared_as: Option<&'static str>,
    message: String,
}

impl<'a> Unmet<'a> {
    fn find(name: &'a str, amount: f64, offers: &[Offer]) -> Option<Self> {
        let most =
            |name| offers.iter().filter_map(|offer| offer.resources.get(name)).fold(0.0, f64::max);
        let bare_name = curly::inside(name).unwrap_or(name);
        let is_open = offers.iter().any(|offer| offer.is_open);
        if !is_accelerator_name(bare_name) || amount <= most(name) || is_open {
            return None;
        }
        let declared =
            UNDERIVED.map(Accelerator::resource).into_iter().filter(|name| most(name) > 0.0);
        let (problem, declared_as) = match Vec::from_iter(declared)[..] {
            _ if most(name) > 0.0 => {
                (format!("no pod has more than {}. Ask for less", most(name)), None)
            }
            [other] => (
                format!("the cluster declares {other}. Ask for {other}"),
                Some(other).filter(|other| amount <= most(other)),
            ),
            _ => (format!("no group declares {name}. Add one that does"), None),
        };
        let message =
            format!("Ray will wait for ever: this asks for {amount} {name}, but {problem}");
        Some(Self { name, amount, declared_as, message })
    }
}
