use std::thread;
use std::time::{Duration, Instant};

use ascend_tensor::{DType, Tensor};
use reshard::Layout;
use tracing::field::Empty;
use yr_transport::Client;

use super::record::{Record, Records, Stamp};
use crate::copy::check_cast;
use crate::description::Binding;
use crate::part::{Part, Reader, Stats};
use crate::{Error, ErrorKind, Result};

/// While it waits, a pull looks at the records less and less often, between these.
const SHORTEST_POLL: Duration = Duration::from_millis(2);
const LONGEST_POLL: Duration = Duration::from_millis(100);
/// So many versions may each be freed just before a pull has got them, until it gives up.
const MOST_MISSES: usize = 16;

/// One worker's side of some weights. Keep it from one version to the next: it has the plan, and
/// knows which version the tensors hold.
#[derive(Debug)]
pub struct Puller {
    name: String,
    layout: Layout,
    reader: Reader,
    /// The last that was pulled.
    version: Option<u64>,
    /// How many ranks published that, and so how many records to ask for at once.
    ranks: usize,
}

/// The choices of [`Puller::pull`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PullOptions {
    version: Option<u64>,
    wait: Duration,
    cast: Option<DType>,
    same_tensors: bool,
}

impl Default for PullOptions {
    fn default() -> Self {
        Self { version: None, wait: Duration::from_secs(600), cast: None, same_tensors: false }
    }
}

impl PullOptions {
    /// For the newest whole version.
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks for this version and no other.
    pub fn version(self, version: u64) -> Self {
        Self { version: Some(version), ..self }
    }

    /// How long to wait if the version is not whole yet, or if none is: ten minutes by default.
    /// [`Client::with_deadline`] bounds the whole call.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Promises that the tensors are those of the puller's last pull, and not new ones. A pull of
    /// the version that they hold then reads nothing. The puller can't tell by itself, since new
    /// tensors may lie where the old ones did.
    pub fn same_tensors(self, same_tensors: bool) -> Self {
        Self { same_tensors, ..self }
    }

    /// Lets what was published as float32 go into tensors of this dtype, bfloat16 or float16. A
    /// cast by the [publisher](crate::PublishOptions::cast) moves half as much, and allows deltas.
    pub fn cast(self, dtype: DType) -> Self {
        Self { cast: Some(dtype), ..self }
    }
}

impl Puller {
    /// For the weights that trainers publish under `name`. A tensor that `layout` lacks is the
    /// whole of the checkpoint's tensor of its own name.
    pub fn new(name: impl Into<String>, layout: Layout) -> Self {
        Self { name: name.into(), layout, reader: Reader::default(), version: None, ranks: 1 }
    }

    /// Overwrites the tensors, on any devices, with a whole version, and gives its number.
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) if the wait ends, [`Expired`](ErrorKind::Expired) if the
    /// version has been freed, and [`InvalidInput`](ErrorKind::InvalidInput) if the tensors don't
    /// fit it. They are then as they were, unless [`Puller::version`] has become `None`.
    pub fn pull<'a>(
        &mut self,
        client: &Client,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a mut Tensor)>,
        options: &PullOptions,
    ) -> Result<u64> {
        let (names, tensors): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        let names: Vec<_> = names.iter().map(AsRef::as_ref).collect();
        let span = tracing::debug_span!(
            "pull",
            name = self.name,
            version = Empty,
            ranks = Empty,
            bytes = Empty
        );
        let _wait = deadline::waits::begin(format!("a pull of the weights {:?}", self.name));
        let before = self.stats().bytes_read;
        let pulled = deadline::timed!(
            span.clone(),
            self.try_pull(client, &names, tensors, options).inspect(|version| {
                span.record("version", version).record("ranks", self.ranks);
                span.record("bytes", self.stats().bytes_read - before);
            })
        );
        pulled.map_err(|error| super::during("pull", &self.name, &error))
    }

    /// The version that the tensors hold all of. There is none after a pull that failed midway.
    pub fn version(&self) -> Option<u64> {
        self.version.filter(|_| self.reader.is_whole())
    }

    /// Says that something else has written the tensors, so that the next pull reads all of them.
    pub fn forget(&mut self) {
        self.reader.forget();
    }

    /// What its pulls have done so far.
    pub fn stats(&self) -> Stats {
        self.reader.stats
    }

    fn try_pull(
        &mut self,
        client: &Client,
        names: &[&str],
        tensors: Vec<&mut Tensor>,
        options: &PullOptions,
    ) -> Result<u64> {
        options.cast.map_or(Ok(()), check_cast)?;
        let named: Vec<_> = names.iter().copied().zip(tensors.iter().map(|one| &**one)).collect();
        let binding = Binding::new(&self.layout, &named)?;
        let mut targets = binding.targets(tensors)?;

        let (give_up, mut poll) = (deadline::after(options.wait), SHORTEST_POLL);
        let mut missed = Vec::new();
        loop {
            let records = Records::read(client, &self.name, self.ranks)?;
            let Some((stamp, parts)) = choose(&records, options.version)? else {
                if Instant::now() >= give_up {
                    return Err(not_whole(&records, options));
                }
                thread::sleep(poll.min(give_up.saturating_duration_since(Instant::now())));
                poll = LONGEST_POLL.min(poll * 2);
                continue;
            };
            if !options.same_tensors && self.reader.holds(&parts) {
                self.reader.forget();
            }
            match self.reader.read(client, &parts, &binding, &mut targets.tensors, options.cast) {
                // If the records still list them when we look again, they were lost and not freed.
                Err(error)
                    if error.kind() == ErrorKind::Expired
                        && missed.last() != Some(&parts)
                        && missed.len() < MOST_MISSES =>
                {
                    missed.push(parts)
                }
                outcome => {
                    outcome?;
                    (self.version, self.ranks) = (Some(stamp.version), parts.len());
                    return Ok(stamp.version);
                }
            }
        }
    }
}

/// The whole version to pull, or `None` if it may be yet to come.
fn choose(records: &Records, wanted: Option<u64>) -> Result<Option<(Stamp, Vec<Part>)>> {
    let newest = records.whole().next();
    let (Some(version), Some((highest, _))) = (wanted, &newest) else { return Ok(newest) };
    // What an earlier attempt published under this number has been given up, even while the
    // later attempt is still on its way there.
    let comes_again =
        |record: &Record| record.begun.attempt > highest.attempt && record.begun.version <= version;
    if records.iter().any(comes_again) {
        return Ok(None);
    }
    let found = records.whole().find(|(stamp, _)| *stamp == Stamp { version, ..*highest });
    let has_restarted = records.iter().any(|record| record.begun.attempt > highest.attempt);
    if found.is_none() && highest.version > version && !has_restarted {
        return Err(ErrorKind::Expired.because(format!(
            "version {version} has been freed or was skipped, and the newest is {}. Pull that",
            highest.version
        )));
    }
    Ok(found)
}

fn not_whole(records: &Records, options: &PullOptions) -> Error {
    let state = match records.furthest() {
        None => {
            "rank 0 has published nothing. Check the name, and that both sides use one store".into()
        }
        Some(furthest) => {
            let version = options.version.unwrap_or(furthest.begun.version);
            let (stamp, ranks) = (Stamp { version, ..furthest.begun }, furthest.world_size);
            format!(
                "ranks {:?} of {ranks} have not published version {version} in attempt {}. Check \
                 that they run, and agree on their number. After one restarts, all must publish \
                 again",
                records.lacking(stamp, ranks),
                stamp.attempt
            )
        }
    };
    ErrorKind::TimedOut.because(format!("after {:?}, {state}", options.wait))
}
