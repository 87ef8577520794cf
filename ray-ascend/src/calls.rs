//! Waiting for one call on each of several actors.

use std::time::{Duration, Instant};

use ray_actor::{ObjectRef, Ray, Value};

use crate::{Error, Result};

/// Every result, or the failure that comes first in time, which is usually the others' cause.
pub(crate) fn all<T: Value>(
    ray: &Ray,
    calls: Vec<ObjectRef<T>>,
    timeout: Duration,
) -> Result<Vec<T>> {
    let start = Instant::now();
    let mut results: Vec<Option<T>> = calls.iter().map(|_| None).collect();
    let mut done = 0;
    while done < calls.len() {
        let ready = ray.wait(&calls, done + 1, timeout.saturating_sub(start.elapsed()))?;
        if ready.len() == done {
            let late: Vec<_> = (0..calls.len()).filter(|&index| results[index].is_none()).collect();
            return Err(Error::TimedOut(format!(
                "actors {late:?} of the list did not answer within {timeout:?}. They may wait for \
                 resources, or be busy with an earlier call"
            )));
        }
        done = ready.len();
        for index in ready {
            if results[index].is_none() {
                results[index] = Some(calls[index].get()?);
            }
        }
    }
    Ok(results.into_iter().flatten().collect())
}
