//! The bridge's functions, made safe: none runs unless Ray is connected.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{ptr, slice};

use parking_lot::{Mutex, RwLock};
use ray_sys::{
    Functions, rb_argument, rb_bytes, rb_call, rb_options, rb_resource, rb_sink, rb_status,
};

use crate::error::{ErrorKind, Result};
use crate::failure;
use crate::ids::{ActorId, Id};

/// An argument as Ray takes it.
pub(crate) enum Passed<'a> {
    Object(&'a [u8]),
    Value { bytes: &'a [u8], metadata: &'static str },
}

/// What to call. It is Python code if it has a module.
#[derive(Clone, Debug, Default)]
pub(crate) struct Callee {
    pub(crate) module: String,
    pub(crate) class: String,
    pub(crate) function: String,
}

#[derive(Debug, Default)]
pub(crate) struct Options {
    pub(crate) resources: Vec<(String, f64)>,
    pub(crate) bundle: Option<(Id, c_int)>,
    pub(crate) runtime_env: serde_json::Value,
    /// More fields of Ray's `TaskSpec`, encoded.
    pub(crate) task_fields: Vec<u8>,
    pub(crate) name: String,
    pub(crate) max_restarts: c_int,
    pub(crate) concurrency: u16,
}

pub(crate) enum Target<'a> {
    Function(&'a Options),
    NewActor(&'a Options),
    Actor(&'a ActorId),
}

/// How long a retired worker waits for its other threads' calls. Ray has already given its devices
/// to others.
const RETIRE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Native {
    bridge: &'static Functions,
    is_closed: AtomicBool,
    /// Each call holds this for reading, so the shutdown can wait for them all.
    in_use: RwLock<()>,
    /// The bytes that this process has put and still holds.
    pub(crate) stored_bytes: AtomicUsize,
    /// Gets the id of each watched object that is ready, and `None` when the connection closes.
    /// It is leaked, because Ray may use it at any time.
    pub(crate) news: &'static Sender<Option<Id>>,
    /// The other end, until the reactor takes it.
    pub(crate) unread_news: Mutex<Option<Receiver<Option<Id>>>>,
}

/// Calls a bridge function with these arguments and a sink, unless the connection is closed.
macro_rules! call {
    ($native:ident.$function:ident($($argument:expr),*)) => {{
        // SAFETY: `while_open` keeps Ray connected, the arguments borrow from values that outlive
        // the call, and the sink is live. Ids come from the bridge.
        $native.while_open(|out| unsafe { $native.bridge.$function($($argument,)* out) })
    }};
}

impl Native {
    /// # Safety
    /// No other `Native` may be open in this process.
    pub(crate) unsafe fn connect(
        bridge: &'static Functions,
        flags: &[String],
        is_worker: bool,
    ) -> Result<Self> {
        let (news, unread_news) = mpsc::channel();
        let native = Self {
            bridge,
            is_closed: false.into(),
            in_use: RwLock::new(()),
            stored_bytes: 0.into(),
            news: Box::leak(Box::new(news)),
            unread_news: Mutex::new(Some(unread_news)),
        };
        let flags: Vec<rb_bytes> = flags.iter().map(Into::into).collect();
        call!(native.rb_init(flags.as_ptr(), flags.len(), is_worker))?;
        Ok(native)
    }

    /// Runs calls until Ray retires this worker. The process must then exit.
    pub(crate) fn serve(&self) -> Result<()> {
        let outcome = call!(self.rb_serve());
        self.is_closed.store(true, Ordering::SeqCst);
        let _ = self.news.send(None);
        let Some(_alone) = self.in_use.try_write_for(RETIRE_TIMEOUT) else {
            // SAFETY: it only ends the process. Exit handlers would free what the stuck call uses.
            unsafe { libc::_exit(outcome.is_err().into()) }
        };
        // SAFETY: the loop has ended, and no other call runs or will.
        outcome.and_then(|_| collect(|out| unsafe { self.bridge.rb_retire(out) })).map(drop)
    }

    /// Refuses new calls, waits for running ones, and disconnects.
    pub(crate) fn close(&self) {
        if !self.is_closed.swap(true, Ordering::SeqCst) {
            let _alone = self.in_use.write();
            // SAFETY: Ray is connected, and no other call runs or will.
            let _ = collect(|out| unsafe { self.bridge.rb_shutdown(out) });
            let _ = self.news.send(None);
        }
    }

    pub(crate) fn put(&self, value: &[u8]) -> Result<Id> {
        call!(self.rb_put(value.into())).map(only)
    }

    /// Ray's C++ API gives no job id, but every object's id holds it.
    pub(crate) fn job_id(&self) -> Result<Id> {
        let object = self.put(b"-")?;
        self.release(&object);
        object
            .get(20..24)
            .map(Id::from)
            .ok_or_else(|| ErrorKind::Other.because("a short object id"))
    }

    /// Gives the id of the result, or of the new actor.
    pub(crate) fn submit(&self, target: Target, callee: &Callee, passed: &[Passed]) -> Result<Id> {
        let arguments: Vec<_> = passed.iter().map(Passed::raw).collect();
        let raw = rb_call {
            module: (&callee.module).into(),
            class_name: (&callee.class).into(),
            function: (&callee.function).into(),
            arguments: arguments.as_ptr(),
            argument_count: arguments.len(),
        };
        let ids = match target {
            Target::Actor(actor) => call!(self.rb_call_actor((&actor.0).into(), &raw)),
            Target::Function(options) => {
                options.with_raw(|options| call!(self.rb_call_function(&raw, options)))
            }
            Target::NewActor(options) => {
                options.with_raw(|options| call!(self.rb_create_actor(&raw, options)))
            }
        };
        ids.map(only)
    }

    pub(crate) fn get(&self, object: &[u8], timeout: Duration) -> Result<Vec<u8>> {
        call!(self.rb_get(object.into(), milliseconds(timeout))).map(only)
    }

    /// Those of `objects` that are ready now.
    pub(crate) fn ready(&self, mut objects: Vec<&[u8]>) -> Result<Vec<Id>> {
        objects.sort_unstable();
        objects.dedup();
        if objects.is_empty() {
            return Ok(Vec::new());
        }
        let all = c_int::try_from(objects.len()).unwrap_or(c_int::MAX);
        let raw: Vec<rb_bytes> = objects.into_iter().map(Into::into).collect();
        call!(self.rb_wait(raw.as_ptr(), raw.len(), all, 0))
    }

    /// Has the id sent to [`Native::news`] once the object is ready.
    pub(crate) fn watch(&self, object: &[u8]) -> Result<()> {
        unsafe extern "C" fn tell(news: *mut c_void, id: rb_bytes) {
            // SAFETY: the context is the leaked sender, and the bridge lends a valid id.
            let _ =
                unsafe { (*news.cast::<Sender<Option<Id>>>()).send(Some(borrow(&id).to_vec())) };
        }
        let ready =
            rb_sink { context: ptr::from_ref(self.news).cast_mut().cast(), push: Some(tell) };
        call!(self.rb_watch(object.into(), ready)).map(drop)
    }

    pub(crate) fn release(&self, object: &[u8]) {
        let _ = call!(self.rb_release(object.into()));
    }

    pub(crate) fn find_actor(&self, name: &str) -> Result<Option<ActorId>> {
        call!(self.rb_find_actor(name.into()))?.pop().map(ActorId::try_from_bytes).transpose()
    }

    pub(crate) fn kill_actor(&self, actor: &ActorId, may_restart: bool) -> Result<()> {
        call!(self.rb_kill_actor((&actor.0).into(), may_restart)).map(drop)
    }

    pub(crate) fn export_actor(&self, actor: &ActorId) -> Result<Vec<u8>> {
        call!(self.rb_export_actor((&actor.0).into())).map(only)
    }

    pub(crate) fn import_actor(&self, exported: &[u8]) -> Result<ActorId> {
        ActorId::try_from_bytes(only(call!(self.rb_import_actor(exported.into()))?))
    }

    /// `fields` are the encoded id and bundles of Ray's `PlacementGroupSpec`.
    pub(crate) fn create_placement_group(&self, fields: &[u8], strategy: c_int) -> Result<()> {
        call!(self.rb_create_placement_group(fields.into(), strategy)).map(drop)
    }

    pub(crate) fn wait_placement_group(&self, group: &[u8], seconds: c_int) -> Result<()> {
        call!(self.rb_wait_placement_group(group.into(), seconds)).map(drop)
    }

    pub(crate) fn remove_placement_group(&self, group: &[u8]) {
        let _ = call!(self.rb_remove_placement_group(group.into()));
    }

    pub(crate) fn own_actor(&self) -> Result<Option<ActorId>> {
        let id = ActorId::try_from_bytes(only(call!(self.rb_own_actor())?))?;
        Ok(id.0.iter().any(|&byte| byte != 0xff).then_some(id))
    }

    /// A name, an index and an amount for each unit of a resource that this worker holds.
    pub(crate) fn own_resources(&self) -> Result<Vec<(String, usize, f64)>> {
        let unit = |items: &[Vec<u8>; 3]| {
            let [name, index, parts] = items.each_ref().map(|item| String::from_utf8_lossy(item));
            Some((name.into_owned(), index.parse().ok()?, parts.parse::<f64>().ok()? / 1e4))
        };
        Ok(call!(self.rb_own_resources())?.as_chunks().0.iter().filter_map(unit).collect())
    }

    pub(crate) fn nodes(&self) -> Result<Vec<Vec<u8>>> {
        call!(self.rb_nodes())
    }

    pub(crate) fn actor_info(&self, actor: &ActorId) -> Result<Option<Vec<u8>>> {
        Ok(call!(self.rb_actor_info((&actor.0).into()))?.pop())
    }

    pub(crate) fn free_resources(&self) -> Result<Vec<Vec<u8>>> {
        call!(self.rb_free_resources())
    }

    pub(crate) fn placement_group_info(&self, group: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(call!(self.rb_placement_group_info(group.into()))?.pop())
    }

    fn while_open(&self, call: impl FnOnce(rb_sink) -> rb_status) -> Result<Vec<Vec<u8>>> {
        let _in_use = self.in_use.read_recursive();
        if self.is_closed.load(Ordering::SeqCst) {
            let problem = "the connection to Ray is closed. Keep the `Ray` value while its actors \
                           and refs are in use";
            return Err(ErrorKind::Connection.because(problem));
        }
        collect(call)
    }
}

impl<'a> Passed<'a> {
    /// One positional argument. Python takes a keyword before each, and this one stands for none.
    pub(crate) fn to_python(bytes: &'a [u8]) -> [Self; 2] {
        [
            Self::Value { bytes: b"__RAY_DUMMY__", metadata: "RAW" },
            Self::Value { bytes, metadata: "XLANG" },
        ]
    }

    fn raw(&self) -> rb_argument {
        let (is_object, bytes, metadata) = match *self {
            Self::Object(id) => (true, id, ""),
            Self::Value { bytes, metadata } => (false, bytes, metadata),
        };
        rb_argument { is_object, bytes: bytes.into(), metadata: metadata.into() }
    }
}

impl Options {
    fn with_raw<T>(&self, work: impl FnOnce(&rb_options) -> T) -> T {
        let resource =
            |(name, amount): &(String, f64)| rb_resource { name: name.into(), amount: *amount };
        let resources: Vec<_> = self.resources.iter().map(resource).collect();
        let info =
            serde_json::json!({"serializedRuntimeEnv": self.runtime_env.to_string()}).to_string();
        let (group, bundle) =
            self.bundle.as_ref().map_or((&[][..], -1), |(id, index)| (id, *index));
        work(&rb_options {
            resources: resources.as_ptr(),
            resource_count: resources.len(),
            placement_group: group.into(),
            bundle,
            runtime_env_info: (&info).into(),
            task_fields: (&self.task_fields).into(),
            actor_name: (&self.name).into(),
            max_restarts: self.max_restarts,
            max_concurrency: self.concurrency.max(1).into(),
        })
    }
}

fn milliseconds(timeout: Duration) -> c_int {
    timeout.as_micros().div_ceil(1000).try_into().unwrap_or(c_int::MAX)
}

fn only(mut items: Vec<Vec<u8>>) -> Vec<u8> {
    items.pop().unwrap_or_default()
}

/// Runs a bridge function with a sink that lives for that call.
pub(crate) fn collect(call: impl FnOnce(rb_sink) -> rb_status) -> Result<Vec<Vec<u8>>> {
    unsafe extern "C" fn push(items: *mut c_void, item: rb_bytes) {
        // SAFETY: the context is the vector below, and the bridge lends a valid item.
        unsafe { (*items.cast::<Vec<Vec<u8>>>()).push(borrow(&item).to_vec()) }
    }
    let mut items = Vec::new();
    let kind = match call(rb_sink { context: ptr::from_mut(&mut items).cast(), push: Some(push) }) {
        rb_status::RB_OK => return Ok(items),
        rb_status::RB_TIMEOUT => ErrorKind::TimedOut,
        _ => ErrorKind::Other,
    };
    Err(failure::read(kind, &only(items)))
}

/// # Safety
/// The bytes must stay valid for as long as `bytes` is borrowed.
pub(crate) unsafe fn borrow(bytes: &rb_bytes) -> &[u8] {
    match bytes.length {
        0 => &[],
        // SAFETY: the caller's promise.
        length => unsafe { slice::from_raw_parts(bytes.data.cast(), length) },
    }
}
