//! This program as one of Ray's worker processes.

mod constructors;
pub(crate) mod context;
mod dcus;
mod flags;

use std::ffi::{c_char, c_int, c_void};
use std::{hint, process, ptr, slice};

use ray_sys::{Functions, rb_bytes, rb_sink};

use self::constructors::Constructor;
use self::flags::Flags;
use crate::connect::{exit, probe};
use crate::connection::{Addresses, Connection};
use crate::error::{ErrorKind, Result};
use crate::failure;
use crate::invocation::{self, Entry, Kind, Language, REGISTRY};
use crate::launch::Launch;
use crate::native::{Native, borrow, collect};
use crate::ray::{OpenConnection, Ray};

/// Runs before `main`, which a worker never enters. So neither the program's own argument parser
/// nor a test harness sees Ray's flags.
#[used]
// SAFETY: the section holds pointers to functions of this type.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: Constructor = take_over;

extern "C" fn take_over(argc: c_int, argv: *const *const c_char, envp: *const *const c_char) {
    // SAFETY: nothing has run yet, so there is no connection.
    let outcome = if let Some(answer) =
        unsafe { probe::answer_if_asked() }.or_else(crate::python::answer_if_asked)
    {
        answer.map(|answer| println!("\n{answer}"))
    } else if let Some((flags, launch)) = Flags::of_this_process().zip(Launch::inherited()) {
        for constructor in constructors::after(&BEFORE_MAIN) {
            // SAFETY: glibc would call it next, with these arguments, but this never returns there.
            unsafe { constructor(argc, argv, envp) };
        }
        serve(&flags, launch)
    } else {
        return exit::disconnect_when_this_thread_exits();
    };
    // The process was started only for that, so the program's `main` must not run.
    process::exit(outcome.map_err(|error| eprintln!("{error}")).map_or(1, |()| 0));
}

fn serve(flags: &Flags, launch: Launch) -> Result<()> {
    // SAFETY: Rust's runtime does the same before `main`.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    // glibc keeps freed memory up to twice the largest block that it has seen freed. Without this,
    // each call with thousands of values spends milliseconds faulting its scratch memory in again.
    drop(hint::black_box(Vec::<u8>::with_capacity(4 << 20)));

    launch.share_home();
    let sdk = flags.ray_folder().and_then(|root| ray_sys::SDK.at(root));
    let sdk = sdk.ok_or_else(|| ErrorKind::Setup.because("this node's Ray lacks ray-cpp"))?;
    let bridge = ray_sys::functions(&sdk, Launch::unpacked_bridge().as_deref())?;
    if flags.is_trial() {
        let other = || {
            ErrorKind::WrongProgram
                .because(format!("{} is another build", launch.program.display()))
        };
        return launch.is_own_build().then_some(()).ok_or_else(other);
    }
    REGISTRY.iter().try_for_each(|entry| register(bridge, entry))?;
    if !launch.is_own_build() {
        invocation::refuse_all(launch.wrong_program("has another build of"));
    }

    // Ray's worker insists on a library to load functions from, and this one is always there.
    let library = sdk.root.join(ray_sys::SDK.marker);
    let all = [&flags.all[..], &[format!("--ray_code_search_path={}", library.display())]].concat();
    let (head, node) = (flags.get("--ray_address="), flags.get("--ray_node_ip_address="));
    let addresses = Addresses { head: head.into(), node: node.into() };
    let ray = Ray::current_or(|| {
        // SAFETY: `current_or` calls this only if there is no connection, and keeps it so.
        let native = unsafe { Native::connect(bridge, &all, true) }?;
        Ok(OpenConnection {
            connection: Connection::new(native, launch, addresses, Some(invocation::run_at_once))?,
            helpers: None,
        })
    })?;
    // Output now goes to Ray's log files. Without this line, Ray would show it to the drivers
    // of all jobs.
    if let Some(job) = sdk_loader::variable("RAY_JOB_ID") {
        println!(":job_id:{job}");
        eprintln!(":job_id:{job}");
    }
    ray.connection().native.serve()
}

fn register(bridge: &Functions, entry: &'static Entry) -> Result<()> {
    register_as(bridge, entry, entry.name, entry.kind == Kind::Method, Language::Rust)?;
    match (entry.kind, entry.python_name()) {
        // A function also runs inside actors.
        (Kind::Function, _) => register_as(bridge, entry, entry.name, true, Language::Rust),
        (_, None) => Ok(()),
        (Kind::Method, Some(name)) => {
            register_as(bridge, entry, &format!("&{name}"), true, Language::Python)
        }
        (Kind::Constructor, Some(name)) => {
            let (class, _) = name.split_once("::").unwrap_or_default();
            let ready = format!("&{class}::__ray_ready__");
            register_as(bridge, &invocation::READY, &ready, true, Language::Python)?;
            register_as(bridge, entry, name, false, Language::Python)
        }
    }
}

fn register_as(
    bridge: &Functions,
    entry: &'static Entry,
    name: &str,
    is_method: bool,
    language: Language,
) -> Result<()> {
    let context = ptr::from_ref(Box::leak(Box::new((entry, language)))).cast();
    // SAFETY: Ray has not started, and `handle` expects this context, which lives for good.
    collect(|out| unsafe { bridge.rb_register(name.into(), is_method, Some(handle), context, out) })
        .map(drop)
}

unsafe extern "C" fn handle(
    context: *const c_void,
    arguments: *const rb_bytes,
    count: usize,
    out: rb_sink,
) -> bool {
    // SAFETY: `register_as` made the context, and the bridge lends `count` valid arguments.
    let ((entry, language), arguments) = unsafe {
        let arguments = if count == 0 { &[] } else { slice::from_raw_parts(arguments, count) };
        let arguments: Vec<_> = arguments.iter().map(|bytes| borrow(bytes)).collect();
        (*context.cast::<(&Entry, Language)>(), arguments)
    };
    let reply =
        invocation::run(entry, language, &arguments, context::show_only_assigned_accelerators)
            .map_err(|error| match language {
                Language::Rust => failure::write(&error),
                _ => error.in_pythons_order().to_string().into_bytes(),
            });
    let (Ok(bytes) | Err(bytes)) = &reply;
    if let Some(push) = out.push {
        // SAFETY: the sink is live during this call, and copies the bytes.
        unsafe { push(out.context, bytes.into()) };
    }
    reply.is_ok()
}
