//! A group, as the driver sees it.

use std::collections::HashMap;
use std::time::Duration;

use ray_actor::{ActorHandle, ObjectRef, Ray, TypedHandle, remote};
use uuid::Uuid;

use super::rendezvous::{Board, BoardHandle};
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
        let members: Vec<_> = actors.into_iter().map(|actor| actor.untyped().clone()).collect();
        check_distinct(&format!("group {name:?}"), &members)?;
        let group = Self {
            name: name.to_owned(),
            members,
            incarnation: Uuid::new_v4(),
            timeout: options.timeout,
        };

        let world_size = group.members.len();
        let board = Board::remote(world_size).spawn(ray)?;
        let joins = group.members.iter().enumerate().map(|(rank, actor)| {
            enter::remote(name, rank, world_size, options, &board, group.incarnation).run_in(actor)
        });
        // The members' own deadlines come first, with the better message.
        let outcome = calls::all(ray, joins.collect(), options.timeout.saturating_mul(4));
        // This also releases those that still wait for a rank that failed.
        board.kill()?;
        outcome.map(|_| group)
    }

    /// The name that members [get](super::get) it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Destroys the group once the members' earlier calls have run, and waits for that.
    pub fn destroy(mut self) -> Result<()> {
        for left in self.dismiss() {
            match left.get_timeout(self.timeout) {
                Err(error) if error.kind() != ray_actor::ErrorKind::ActorDied => {
                    return Err(error.into());
                }
                _ => (),
            }
        }
        Ok(())
    }

    fn dismiss(&mut self) -> Vec<ObjectRef<()>> {
        let members = std::mem::take(&mut self.members).into_iter();
        members.map(|actor| leave::remote(&self.name, self.incarnation).run_in(&actor)).collect()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.dismiss();
    }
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
    board: BoardHandle,
    incarnation: Uuid,
) -> Result<()> {
    let entered = member::enter(name, rank, world_size, options, Some(board), incarnation);
    entered.map(drop).map_err(|error| Error::invalid(format!("rank {rank}: {error}")))
}

#[remote]
fn leave(name: &str, incarnation: Uuid) -> Result<()> {
    member::leave(name, incarnation)
}
