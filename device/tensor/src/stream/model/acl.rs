//! Streams and events as ACL has them, with a thread of the model checker as the device.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::{self, NonNull};

use ascend_acl_sys::Functions;
use testkit::model::{may_switch, thread};

use crate::{DType, Device, Tensor};

/// The one byte of a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Cell(usize);

#[derive(Clone, Copy)]
pub(super) enum Task {
    Write(Cell, u8),
    Copy {
        from: Cell,
        to: Cell,
    },
    Fail,
    /// Starts a library's write, which waits for a late peer, and which no abort ends.
    Post(Cell),
    Record,
    Wait(Position),
}

/// A stream, and a number of its tasks.
type Position = (usize, usize);

#[derive(Default)]
struct RawStream {
    tasks: VecDeque<Task>,
    finished: usize,
    has_failed: bool,
}

#[derive(Default)]
pub(super) struct World {
    streams: Vec<RawStream>,
    events: Vec<Position>,
    cells: Vec<u8>,
    posted: Vec<Cell>,
    pub(super) is_library_stopped: bool,
    is_over: bool,
    /// A panic cannot leave a C function, so what one finds is kept for the end.
    faults: Vec<&'static str>,
}

thread_local! {
    // All of a model's threads take turns on one real thread.
    static WORLD: RefCell<World> = RefCell::default();
    // SAFETY: `function` gives each name a function that fits its signature.
    static DEVICE: Device = Device::over(unsafe { Functions::resolve(function) });
}

/// One atomic step, before which the checker may switch threads.
pub(super) fn world<T>(step: impl FnOnce(&mut World) -> T) -> T {
    if !std::thread::panicking() {
        may_switch();
    }
    WORLD.with_borrow_mut(step)
}

pub(super) fn with_device(scenario: impl FnOnce(Device)) {
    WORLD.take();
    let device = thread::spawn(|| {
        while !world(|world| world.is_over) {
            let streams = world(|world| world.streams.len());
            (0..streams).for_each(|stream| world(|world| world.step(stream)));
            thread::yield_now();
        }
    });
    scenario(DEVICE.with(|device| *device));
    // Work that was left in a dropped stream still runs.
    while world(|world| world.streams.iter().any(|stream| !stream.tasks.is_empty())) {
        thread::yield_now();
    }
    world(|world| world.is_over = true);
    device.join().unwrap();
    assert_eq!(world(|world| world.faults.clone()), [""; 0]);
}

pub(super) fn tensor(device: Device) -> (Tensor, Cell) {
    struct Owner(Cell);
    impl Drop for Owner {
        fn drop(&mut self) {
            let is_idle = world(|world| world.is_idle(self.0));
            assert!(is_idle || std::thread::panicking(), "memory was freed under a task");
        }
    }
    let cell = world(|world| {
        world.cells.push(0);
        Cell(world.cells.len() - 1)
    });
    let address = ptr::without_provenance_mut(4096 + cell.0);
    // SAFETY: only the model uses the address, and never follows it.
    let tensor =
        unsafe { Tensor::from_raw_parts(address, DType::U8, &[1], Some(device), Owner(cell)) };
    (tensor.unwrap(), cell)
}

impl World {
    pub(super) fn push(&mut self, stream: *mut c_void, task: Task) {
        self.streams[stream.addr()].tasks.push_back(task);
    }

    pub(super) fn is_idle(&self, cell: Cell) -> bool {
        let touches = |task: &Task| match *task {
            Task::Write(target, _) => target == cell,
            Task::Copy { from, to } => from == cell || to == cell,
            Task::Post(target) => target == cell && !self.is_library_stopped,
            _ => false,
        };
        let posted = self.posted.iter().map(|&cell| Task::Post(cell));
        let queued = self.streams.iter().flat_map(|stream| &stream.tasks).copied();
        !queued.chain(posted).any(|task| touches(&task))
    }

    pub(super) fn read(&self, cell: Cell) -> u8 {
        assert!(self.is_idle(cell), "the host reads memory that a task still uses");
        self.cells[cell.0]
    }

    fn is_reached(&self, (stream, tasks): Position) -> bool {
        self.streams[stream].finished >= tasks
    }

    fn step(&mut self, stream: usize) {
        let Some(&task) = self.streams.get(stream).and_then(|raw| raw.tasks.front()) else {
            return;
        };
        match task {
            Task::Wait(position) if !self.is_reached(position) => return,
            Task::Post(cell) if self.posted.contains(&cell) => return,
            Task::Post(cell) => return self.posted.push(cell),
            Task::Write(cell, value) => self.cells[cell.0] = value,
            Task::Copy { from, to } => self.cells[to.0] = self.cells[from.0],
            Task::Fail => self.streams[stream].has_failed = true,
            Task::Wait(_) | Task::Record => {}
        }
        self.streams[stream].tasks.pop_front();
        self.streams[stream].finished += 1;
    }
}

/// Defines C functions that each take one step. Handles are indexes.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*) = $step:expr;)*) => {
        fn function(name: &std::ffi::CStr) -> Option<NonNull<c_void>> {
            $(if name.to_bytes() == stringify!($name).as_bytes() {
                extern "C" fn entry($($argument: $type),*) -> i32 {
                    world::<Option<i32>>($step).unwrap_or(0)
                }
                return NonNull::new(entry as *mut c_void);
            })*
            // The rest, which bind contexts and destroy events, do nothing and succeed.
            extern "C" fn nothing() -> usize {
                0
            }
            NonNull::new(nothing as *mut c_void)
        }
    };
}

functions! {
    aclrtCreateStream(new: &mut usize) = |world| {
        *new = world.streams.len();
        world.streams.push(RawStream::default());
        None
    };
    aclrtCreateEventExWithFlag(new: &mut usize) = |world| {
        *new = world.events.len();
        world.events.push((0, usize::MAX));
        None
    };
    aclrtRecordEvent(event: usize, stream: usize) = |world| {
        let raw = &mut world.streams[stream];
        raw.tasks.push_back(Task::Record);
        world.events[event] = (stream, raw.finished + raw.tasks.len());
        None
    };
    aclrtStreamWaitEvent(stream: usize, event: usize) = |world| {
        world.streams[stream].tasks.push_back(Task::Wait(world.events[event]));
        None
    };
    aclrtQueryEventStatus(event: usize, status: &mut u32) = |world| {
        *status = world.is_reached(world.events[event]).into();
        None
    };
    aclrtSynchronizeStreamWithTimeout(stream: usize) = |world| {
        if !world.streams[stream].tasks.is_empty() {
            world.faults.push("a busy stream was synchronised, which blocks");
        }
        std::mem::take(&mut world.streams[stream].has_failed).then_some(507_013)
    };
    aclrtStreamAbort(stream: usize) = |world| {
        let raw = &mut world.streams[stream];
        raw.finished += raw.tasks.drain(..).count();
        None
    };
    aclrtDestroyStreamForce(stream: usize) = |world| {
        assert!(world.streams[stream].tasks.is_empty(), "a busy stream was destroyed");
        None
    };
}
