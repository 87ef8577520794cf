//! One version, for a reader that has no model of its own yet.

use std::collections::BTreeMap;

use ascend_tensor::{DType, Tensor};
use reshard::Layout;
use yr_transport::Client;

use super::{NEED, PullOptions, during};
use crate::binder::Binder;
use crate::copy::{check_cast, is_cast};
use crate::names::Prefix;
use crate::part::{self, Checkpoint, Part, Reader, Request};
use crate::{Result, if_full, prefix};

/// One whole version, which says what tensors it has and gives any of them whole.
///
/// ```
/// use ray_ascend_weights::{Published, PullOptions};
/// # use ray_ascend_weights::{Layout, PublishOptions, Publisher};
/// # let store = yr_transport::Worker::start()?;
/// # let client = store.connect()?;
/// # let bias = ascend_tensor::Tensor::from_slice(&[1.0f32, 2.0], &[2])?;
/// # Publisher::new("policy", Layout::new()).publish(&client, 7, [("bias", &bias)], &PublishOptions::new(0, 1))?;
///
/// let newest = Published::find(&client, "policy", &PullOptions::new())?;
/// let mut tensors = newest.zeros()?;
/// newest.read(&client, &mut tensors)?;
/// assert_eq!((newest.version(), tensors["bias"].to_vec::<f32>()?), (7, vec![1.0, 2.0]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Published {
    name: String,
    version: u64,
    parts: Vec<Part>,
    checkpoint: Checkpoint,
    /// What the parts have before each of those names.
    wrapper: Prefix,
    cast: Option<DType>,
}

impl Published {
    /// Waits for the newest version, or the one that the options name. It heeds their cast too.
    pub fn find(client: &Client, name: &str, options: &PullOptions) -> Result<Self> {
        let _wait = deadline::waits::begin(format!("a search for the weights {name:?}")).logged();
        let find = || {
            let PullOptions { version: wanted, wait, cast, .. } = *options;
            cast.map_or(Ok(()), check_cast)?;
            let (version, parts) = super::find(client, &prefix(name)?, wanted, wait)?;
            let (checkpoint, wrapper) = part::unwrapped(part::checkpoint(client, &parts)?);
            Ok(Self { name: name.to_owned(), version, parts, checkpoint, wrapper, cast })
        };
        find().map_err(|error| during("find", name, error))
    }

    /// Its number.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Each tensor's name, dtype after any cast, and whole shape, in the order of the names.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (&str, DType, &[usize])> {
        self.checkpoint.iter().map(|(name, (dtype, shape))| {
            (&name[..], self.cast.filter(|_| is_cast(*dtype)).unwrap_or(*dtype), &shape[..])
        })
    }

    /// A CPU tensor for each, to [read](Self::read) or [pull](crate::Puller::pull) into.
    pub fn zeros(&self) -> Result<BTreeMap<String, Tensor>> {
        let zeros = |(name, dtype, shape): (&str, _, _)| {
            Ok((name.to_owned(), Tensor::zeros(dtype, shape)?))
        };
        self.tensors().map(zeros).collect()
    }

    /// Overwrites whole tensors of any of its names, on any devices. It fails with
    /// [`Expired`](yr_transport::ErrorKind::Expired) once the version has been freed.
    pub fn read<'a>(
        &self,
        client: &Client,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a mut Tensor)>,
    ) -> Result<()> {
        let read = || {
            let stored_name = |name: &str| self.wrapper.put_before(name);
            let as_stored =
                tensors.into_iter().map(|(name, one)| (stored_name(name.as_ref()), one));
            let (binding, mut targets) = Binder::new(Layout::new()).bind_targets(as_stored)?;
            let request = Request::new(&binding, self.cast);
            Reader::default().read(client, &self.parts, request, &mut targets.tensors, || Ok(()))
        };
        let action = format!("read version {} of", self.version);
        read().map_err(|error| during(&action, &self.name, if_full(error, NEED)))
    }
}
