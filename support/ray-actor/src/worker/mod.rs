//! This program as one of Ray's workers.

#[allow(missing_docs, reason = "only generated code uses these")]
pub(crate) mod invocation;

use std::ffi::{OsString, c_void};
use std::path::Path;
use std::{env, hint, process, ptr, slice};

use ray_sys::{Functions, rb_bytes, rb_sink};

use self::invocation::{Caller, Entry, Kind, REGISTRY};
use crate::launch::Launch;
use crate::native::{Native, borrow, collect};
use crate::session::Session;
use crate::{ErrorKind, Ray, Result, connect, exit};

/// Runs before `main`, which a worker never enters. So neither the program's own argument parser
/// nor a test harness sees Ray's flags.
#[used]
// SAFETY: the section holds pointers to functions that may ignore their arguments.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = take_over;

extern "C" fn take_over() {
    let outcome = if let Some(request) = connect::asked_to_probe() {
        // SAFETY: nothing has run yet, so there is no connection.
        unsafe { connect::answer_probe(&request) }.map(|answer| println!("\n{answer}"))
    } else if let Some(launch) = is_worker().then(Launch::inherited).flatten() {
        serve(launch)
    } else {
        return exit::disconnect_when_this_thread_exits();
    };
    // This process exists for that one job.
    process::exit(outcome.map_err(|error| eprintln!("{error}")).map_or(1, |()| 0));
}

pub(crate) fn is_worker() -> bool {
    env::args_os().next().is_some_and(|program| Path::new(&program).ends_with("cpp/default_worker"))
}

/// The value of one of the flags that Ray gave this worker.
pub(crate) fn flag(name: &str) -> String {
    let mut flags = env::args_os().flat_map(OsString::into_string);
    flags.find_map(|flag| Some(flag.strip_prefix(name)?.to_owned())).unwrap_or_default()
}

fn serve(launch: Launch) -> Result<()> {
    // SAFETY: Rust's runtime does the same before `main`.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    // glibc keeps freed memory up to twice the largest block that it has seen freed. Without this,
    // each call with thousands of values spends milliseconds faulting its scratch memory in again.
    drop(hint::black_box(Vec::<u8>::with_capacity(4 << 20)));

    let mut arguments = env::args_os();
    let worker = arguments.next().unwrap_or_default();
    let sdk = Path::new(&worker).ancestors().nth(2).and_then(|root| ray_sys::SDK.at(root));
    let sdk = sdk.ok_or_else(|| ErrorKind::Setup.because("this node's Ray lacks ray-cpp"))?;
    let bridge = ray_sys::functions(&sdk)?;
    REGISTRY.iter().try_for_each(|entry| register(bridge, entry))?;

    let mut flags: Vec<_> = arguments.flat_map(OsString::into_string).collect();
    flags.push(format!("--ray_code_search_path={}", sdk.root.join(ray_sys::SDK.marker).display()));
    // SAFETY: nothing has run yet, so there is no connection.
    let native = unsafe { Native::connect(bridge, &flags, true) }?;

    invocation::refuse_all_if(launch.check_own_build());
    let session =
        Session::new(native, launch, flag("--ray_address="), flag("--ray_node_ip_address="));
    Ray::in_worker(session).session().native.serve()
}

fn register(bridge: &Functions, entry: &'static Entry) -> Result<()> {
    let for_python = match entry.kind {
        Kind::Constructor => entry.python_name().map(str::to_owned),
        Kind::Method => entry.python_name().map(|name| format!("&{name}")),
        Kind::Function => None,
    };
    let is_method = entry.kind == Kind::Method;
    let names = [
        Some((entry.name.to_owned(), is_method, Caller::Rust)),
        // A function also runs inside actors.
        (entry.kind == Kind::Function).then(|| (entry.name.to_owned(), true, Caller::Rust)),
        for_python.map(|name| (name, is_method, Caller::Python)),
    ];
    for (name, is_method, caller) in names.into_iter().flatten() {
        let context = ptr::from_ref(Box::leak(Box::new((entry, caller)))).cast();
        // SAFETY: Ray has not started, and `handle` expects this context, which lives for good.
        collect(|out| unsafe {
            bridge.rb_register((&name).into(), is_method, Some(handle), context, out)
        })?;
    }
    Ok(())
}

unsafe extern "C" fn handle(
    context: *const c_void,
    arguments: *const rb_bytes,
    count: usize,
    out: rb_sink,
) -> bool {
    // SAFETY: `register` made the context, and the bridge lends `count` valid arguments.
    let ((entry, caller), arguments) = unsafe {
        let arguments = if count == 0 { &[] } else { slice::from_raw_parts(arguments, count) };
        let arguments: Vec<_> = arguments.iter().map(|bytes| borrow(bytes)).collect();
        (*context.cast::<(&Entry, Caller)>(), arguments)
    };
    let reply =
        invocation::run(entry, caller, &arguments).map_err(|error| error.to_string().into_bytes());
    let (Ok(bytes) | Err(bytes)) = &reply;
    if let Some(push) = out.push {
        // SAFETY: the sink is live during this call, and copies the bytes.
        unsafe { push(out.context, bytes.into()) };
    }
    reply.is_ok()
}
