//! Finds the name that a misspelt limit of NPUs was meant to have. Kubernetes takes any name, and
//! leaves the pod pending for ever.

use strsim::damerau_levenshtein as distance;

const DOMAIN: &str = "huawei.com";
/// What Huawei's device plugin, HAMi's and Huawei Cloud's register, with the commonest first.
const CHIPS: [&str; 14] = [
    "Ascend910",
    "Ascend310",
    "Ascend310P",
    "Ascend910A",
    "Ascend910B",
    "Ascend910B2",
    "Ascend910B3",
    "Ascend910B4",
    "Ascend910C",
    "ascend-1980",
    "ascend-310",
    "ascend-d910",
    "npu",
    "npu-core",
];

/// The real name that `resource` is close to, unless it is one itself.
pub(super) fn meant_by(resource: &str) -> Option<String> {
    let (domain, chip) = resource.split_once('/').unwrap_or(("", resource));
    if !domain.is_empty() && distance(&domain.to_ascii_lowercase(), DOMAIN) > 2 {
        return None;
    }
    let chip = if is_real(chip) { chip } else { nearest(chip)? };
    Some(format!("{DOMAIN}/{chip}")).filter(|meant| meant != resource)
}

/// Plugins add new models and shares of a chip, such as `Ascend910B4-1` and `Ascend310P-2c`.
fn is_real(chip: &str) -> bool {
    let model = chip.split('-').next().unwrap_or_default();
    let mut variants = ["Ascend310", "Ascend710", "Ascend910", "Ascend950"]
        .into_iter()
        .filter_map(|family| model.strip_prefix(family));
    let is_variant = |variant: &str| {
        variant.is_empty() || variant.starts_with(|letter: char| letter.is_ascii_uppercase())
    };
    CHIPS.contains(&chip) || chip.starts_with("ascend-310") || variants.any(is_variant)
}

fn nearest(chip: &str) -> Option<&'static str> {
    let plain = |name: &str| name.to_ascii_lowercase().replace(['-', '_', ' '], "");
    let chip = plain(chip);
    // One letter turns a short name into another word.
    let is_near = |&(slips, known): &(usize, &str)| slips <= usize::from(known.len() > 8);
    let candidates = CHIPS.into_iter().map(|known| (distance(&chip, &plain(known)), known));
    candidates.filter(is_near).min_by_key(|&(slips, _)| slips).map(|(_, known)| known)
}
