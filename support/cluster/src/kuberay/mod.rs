//! Checks, mends and writes KubeRay manifests.
//!
//! ```
//! let manifest = r#"
//! kind: RayCluster
//! spec:
//!   workerGroupSpecs:
//!     - rayStartParams:
//!         resources: '{"NPU": 1}'
//! "#;
//! let report = ray_ascend_cluster::kuberay::check(manifest.as_bytes())?;
//! assert_eq!(report.findings[0].line, 6);
//! assert!(ray_ascend_cluster::kuberay::check(&report.mended[..])?.findings.is_empty());
//! # Ok::<(), ray_ascend_cluster::kuberay::Error>(())
//! ```

mod curly;
mod generate;
mod group;
mod limits;
mod objects;
mod requests;
mod resources;
mod review;
mod shell;
mod source;
mod yaml;

use std::io::{self, Read};

pub use generate::ClusterOptions;
use review::Review;
use source::Source;

/// Why a manifest could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input failed, is empty, or is too long.
    #[error("cannot read the manifest: {0}")]
    Read(io::Error),
    /// The input is not YAML or JSON, or its aliases expand without measure.
    #[error("line {line}, column {column}: {problem}")]
    #[non_exhaustive]
    Syntax {
        /// The line, from 1.
        line: usize,
        /// The character in that line, from 1.
        column: usize,
        /// What is wrong there.
        problem: String,
    },
    /// One of the [`ClusterOptions`] has a value that Kubernetes or Ray would refuse.
    #[error("{0}")]
    Invalid(String),
}

/// A fault in a manifest.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The line, from 1.
    pub line: usize,
    /// What will go wrong, and what to write instead.
    pub message: String,
    /// Whether [`Report::mended`] is free of it. The others need a person's choice.
    pub fixable: bool,
}

/// What [`check`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// How many Ray objects the input holds. Other kinds are passed over.
    pub objects: usize,
    /// The faults, in the order of their lines.
    pub findings: Vec<Finding>,
    /// The input, in its own encoding, with only the fixable faults changed.
    pub mended: Vec<u8>,
}

/// Checks each RayCluster, RayJob, RayCronJob and RayService in up to 64 MiB of YAML or JSON.
pub fn check(manifest: impl Read) -> Result<Report, Error> {
    let source = Source::read(manifest).map_err(Error::Read)?;
    let text = source.text();
    let (stream, broken_by_curly_quotes) = match yaml::parse(text) {
        Ok(stream) => (stream, None),
        Err(error) => match yaml::parse_masked(text, &curly::mask(text)) {
            Ok(stream) => (stream, Some(error)),
            Err(error) => return Err(source.explain(error)),
        },
    };

    // A change below an anchor reaches all of its users. Where that wrongs one, do without it.
    let mut attempts = [&[][..], &stream.shared]
        .into_iter()
        .map(|off_limits| objects::review(Review::new(text, off_limits), &stream.documents));
    let review = match (attempts.find(is_sound), broken_by_curly_quotes) {
        (Some(review), _) => review,
        (None, Some(error)) => return Err(source.explain(error)),
        (None, None) => objects::review(Review::new(text, &[]), &stream.documents).without_edits(),
    };

    let findings = review.faults.iter().map(|((at, message), &fixable)| Finding {
        line: source.line(*at),
        message: message.clone(),
        fixable,
    });
    let (findings, mended) = (findings.collect(), source.with_edits(&review.edits));
    Ok(Report { objects: review.objects, findings, mended })
}

/// Reads the mended text back: each group must declare what was meant, and no fault may be new.
fn is_sound(review: &Review) -> bool {
    let mended = review.edits.apply(review.text.as_bytes());
    let mended = String::from_utf8_lossy(&mended);
    yaml::parse(&mended).is_ok_and(|stream| {
        let again = objects::review(Review::new(&mended, &[]), &stream.documents);
        let left = review.faults.values().filter(|&&fixable| !fixable).count();
        again.declared == review.meant && again.faults.len() <= left
    })
}
