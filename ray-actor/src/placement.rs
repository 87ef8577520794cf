//! Resources reserved together.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{ErrorKind, Result};
use crate::ids::Id;
use crate::ray::Ray;
use crate::scheduling::resources::{self, Request};
use crate::scheduling::{Bundles, Strategy};

/// Bundles of resources, reserved all at once, for [`Remote::bundle`](crate::Remote::bundle).
///
/// The group is removed, with the actors in it, once every clone of it and every handle that was
/// spawned in it is dropped.
#[derive(Clone, Debug)]
pub struct PlacementGroup(Arc<Reserved>);

#[derive(Debug)]
struct Reserved {
    group: Bundles,
    bundles: Vec<Request>,
}

/// A [`PlacementGroup`] to [reserve](Self::reserve).
#[derive(Clone, Debug)]
#[must_use = "nothing is reserved until `reserve`"]
pub struct Reservation {
    bundles: Vec<Request>,
    strategy: Strategy,
    timeout: Duration,
    waits_for_nodes: bool,
}

impl Reservation {
    /// [`Strategy::Pack`] by default.
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy, ..self }
    }

    /// How long to wait for room: five minutes by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Waits for nodes that have the resources, instead of failing when there are too few yet.
    pub fn wait_for_nodes(self) -> Self {
        Self { waits_for_nodes: true, ..self }
    }

    /// Waits until every bundle is reserved, on nodes that can run this program.
    pub fn reserve(self, ray: &Ray) -> Result<PlacementGroup> {
        let Self { mut bundles, strategy, timeout, waits_for_nodes } = self;
        if bundles.is_empty() || bundles.iter().any(Vec::is_empty) {
            let problem = "a placement group needs a bundle, and each bundle a resource";
            return Err(ErrorKind::InvalidInput.because(problem));
        }
        let connection = ray.connection();
        bundles
            .iter_mut()
            .try_for_each(|bundle| resources::complete(bundle, &connection.native))?;
        let group = connection.scheduler.reserve(&bundles, strategy, timeout, waits_for_nodes)?;
        Ok(PlacementGroup(Arc::new(Reserved { group, bundles })))
    }
}

impl PlacementGroup {
    /// Prepares a group of these bundles, such as `[[("NPU", 1.0)]; 8]`.
    pub fn of<N: Into<String>>(
        bundles: impl IntoIterator<Item: IntoIterator<Item = (N, f64)>>,
    ) -> Reservation {
        let bundles = bundles
            .into_iter()
            .map(|bundle| bundle.into_iter().map(|(name, amount)| (name.into(), amount)).collect());
        Reservation {
            bundles: bundles.collect(),
            strategy: Strategy::Pack,
            timeout: Duration::from_secs(300),
            waits_for_nodes: false,
        }
    }

    /// Ray's name for the bundle, and its resources, once they are known to cover `request`.
    pub(crate) fn place(&self, index: usize, request: &Request) -> Result<((Id, c_int), &Request)> {
        let Reserved { group, bundles } = &*self.0;
        let (Some(bundle), Ok(number)) = (bundles.get(index), index.try_into()) else {
            let problem = format!("there is no bundle {index} in a group of {}", bundles.len());
            return Err(ErrorKind::InvalidInput.because(problem));
        };
        let has = |(name, amount): &(String, f64)| {
            bundle.iter().any(|held| held.0 == *name && held.1 >= *amount)
        };
        if !request.iter().all(has) {
            let problem = format!("bundle {index} has {bundle:?}, which is less than {request:?}");
            return Err(ErrorKind::Infeasible.because(problem));
        }
        Ok(((group.id.clone(), number), bundle))
    }
}
