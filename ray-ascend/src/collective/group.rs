//! A group, as the driver sees it.

use std::collections::HashMap;
use std::time::Duration;

use ray_actor::{ActorHandle, ObjectRef, Ray, TypedHandle, extension, remote};
use uuid::Uuid;

use super::ending::{Ending, abort, leave};
use super::rendezvous::{MeetingPoint, MeetingPointHandle};
use super::{GroupOptions, member};
use crate::{Error, Result, calls};

/// A group that this process made. Dropping it destroys the group, without waiting.
#[derive(Debug)]
#[must_use = "dropping it destroys the group"]
pub struct Group {
    name: String,
    members: Vec<ActorHandle>,
    incarnation: Uuid,
    timeout: Duration,
}

impl Group {
    /// Makes a group of actors that each hold an NPU. Their ranks are their places in the list.
    pub fn create<'a, H: TypedHandle + 'a>(
        ray: &Ray,
        name: &str,
        actors: impl IntoIterator<Item = &'a H>,
    ) -> Result<Self> {
        Self::create_with(ray, name, actors, &GroupOptions::new())
    }

    /// Like [`Group::create`], with options.
    pub fn create_with<'a, H: TypedHandle + 'a>(
        ray: &Ray,
        name: &str,
        actors: impl IntoIterator<Item = &'a H>,
        options: &GroupOptions,
    ) -> Result<Self> {
        let members = untyped(actors);
        check_distinct(&format!("group {name:?}"), &members)?;
        let group = Self {
            name: name.to_owned(),
            members,
            incarnation: Uuid::new_v4(),
            timeout: options.0.get_timeout(),
        };

        let world_size = group.members.len();
        let point = MeetingPoint::remote(world_size).spawn(ray)?;
        let earlier = Ending::all_named(name);
        let joins = group.members.iter().enumerate().map(|(rank, actor)| {
            enter::remote(name, rank, world_size, options, &point, group.incarnation, &earlier)
                .run_in(actor)
        });
        // Wait longer than the members do, since their own timeouts say which ranks were missing.
        let outcome = calls::all(ray, joins.collect(), group.timeout.saturating_mul(4));
        // This also releases those that still wait for a rank that failed.
        point.kill()?;
        outcome.map(|_| group)
    }

    /// Like [`Group::create_with`], for async code. Dropping the future doesn't stop the members
    /// from meeting, but destroys the group when they have.
    pub fn create_async<'a, H: TypedHandle + 'a, I: IntoIterator<Item = &'a H>>(
        ray: &Ray,
        name: &str,
        actors: I,
        options: &GroupOptions,
    ) -> impl Future<Output = Result<Self>> + Send + 'static + use<H, I> {
        let (ray, name, members, options) =
            (ray.clone(), name.to_owned(), untyped(actors), options.clone());
        blocking::unblock(move || Self::create_with(&ray, &name, &members, &options))
    }

    /// Fails the group in every member now, also in those that are inside a collective. Their
    /// operations fail with `reason`, and the group can then be made again under its name.
    ///
    /// It returns at once. A member that can't be reached directly is told in turn with its calls.
    pub fn abort(&self, reason: &str) {
        let ending = Ending::record(&self.name, self.incarnation, Some(reason));
        for member in &self.members {
            extension::run_soon(abort::remote(&ending), member);
        }
    }

    /// The name that members [get](super::get) it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Destroys the group once the members' earlier calls have run, and waits for that.
    pub fn destroy(mut self) -> Result<()> {
        for left in self.ask_to_leave() {
            match left.get_timeout(self.timeout) {
                Err(error) if error.kind() != ray_actor::ErrorKind::ActorDied => {
                    return Err(error.into());
                }
                _ => (),
            }
        }
        Ok(())
    }

    fn ask_to_leave(&mut self) -> Vec<ObjectRef<()>> {
        let ending = Ending::record(&self.name, self.incarnation, None);
        let members = std::mem::take(&mut self.members).into_iter();
        members.map(|actor| leave::remote(&ending).run_in(&actor)).collect()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.ask_to_leave();
    }
}

pub(crate) fn untyped<'a, H: TypedHandle + 'a>(
    actors: impl IntoIterator<Item = &'a H>,
) -> Vec<ActorHandle> {
    actors.into_iter().map(|actor| actor.untyped().clone()).collect()
}

/// Lists actors of any types, for a [`Group`] or a [`WeightSync`](crate::WeightSync). An item that
/// starts with `..` is a borrowed list of handles.
///
/// ```no_run
/// # use ray_ascend::ray::{ActorHandle, Ray};
/// # fn make(ray: &Ray, trainer: ActorHandle, workers: Vec<ActorHandle>) -> ray_ascend::Result<()> {
/// let group = ray_ascend::Group::create(ray, "sync", ray_ascend::actors![trainer, ..&workers])?;
/// # Ok(()) }
/// ```
#[macro_export]
macro_rules! actors {
    () => { ::std::iter::empty::<&$crate::ray::ActorHandle>() };
    (..$list:expr $(, $($rest:tt)*)?) => {
        ::std::iter::IntoIterator::into_iter($list)
            .map($crate::ray::TypedHandle::untyped)
            .chain($crate::actors![$($($rest)*)?])
    };
    ($actor:expr $(, $($rest:tt)*)?) => {
        ::std::iter::once::<&$crate::ray::ActorHandle>(&$actor).chain($crate::actors![$($($rest)*)?])
    };
}

pub(crate) fn check_distinct(what: &str, actors: &[ActorHandle]) -> Result<()> {
    if actors.is_empty() {
        return Err(Error::invalid(format!("{what} has no actor. Give it at least one")));
    }
    let mut places = HashMap::new();
    for (place, actor) in actors.iter().enumerate() {
        if let Some(first) = places.insert(actor.id(), place) {
            return Err(Error::invalid(format!(
                "{what} has one actor in places {first} and {place}. List each once"
            )));
        }
    }
    Ok(())
}

#[remote]
fn enter(
    name: &str,
    rank: usize,
    world_size: usize,
    options: &GroupOptions,
    point: MeetingPointHandle,
    incarnation: Uuid,
    earlier: Vec<Ending>,
) -> Result<()> {
    let left = earlier.iter().try_for_each(leave);
    let entered = left
        .and_then(|()| member::enter(name, rank, world_size, options, Some(point), incarnation));
    entered.map(drop).map_err(|error| error.so(format!("rank {rank} could not join")))
}
