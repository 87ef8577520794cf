//! A client in a process of its own, which a test can put on another host, freeze or kill.

use std::process::Command;
use std::time::Duration;

use ascend_tensor::DType;
use testkit::{PATIENCE, Process};
use yr_transport::{Client, ClientOptions, Format, Handle, Owner, PutOptions, Result, Tensors};

use crate::staged::{npu, upload};
use crate::support::*;

pub(crate) const LEASE: Duration = Duration::from_secs(6);

/// The arguments of [`patterns`].
pub(crate) type Contents = (usize, usize, usize);

#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) enum Order {
    /// Answers with the handle.
    Put(Contents),
    PutUpstream(Contents),
    PutFromNpu(u32, Contents),
    /// Gets the object onto an NPU by any route, and checks it.
    GetOn(u32, Handle, Contents),
    /// Gets the object onto an NPU by the direct route, checks it, and overwrites its own copy.
    GetDirect(u32, Handle, Contents),
    /// The same by IPC, beside a communicator, and with no byte through the host.
    GetByIpc(u32, Handle, Contents),
    /// Answers once the client has looked after its offers a few times, or has none.
    LookAfterOffers,
    /// Gets the object, keeps it, and checks it.
    Get(Handle, Contents),
    /// Allocates so many bytes in the store and keeps them unpublished.
    Allocate(usize),
    /// Answers after the first round, and goes on until it is killed.
    PutForEver(Contents),
    GetForEver(Handle),
    /// Always under the same key.
    SetValue,
    Delete(Handle),
    Release,
    Drop,
    Detach,
    /// Calls `exit` while other threads are in calls.
    ExitMidCall,
    /// Answers whether a forked child was refused a call and then exited cleanly.
    Fork,
}

pub(crate) struct Peer(pub(crate) Process);

impl Peer {
    /// The caller sets its worker with [`connect_to`].
    pub(crate) fn command() -> Command {
        testkit::test_as("peer::another_process_reads_an_object_and_we_read_its_own", "peer")
    }

    /// For a peer that meets no fault, but moves so much that a busy machine may stall it.
    pub(crate) fn patient_command() -> Command {
        let mut command = Self::command();
        command.env("PEER_IS_PATIENT", "1");
        command
    }

    pub(crate) fn start(address: std::net::SocketAddr) -> Self {
        Self(Process::spawn(connect_to(Self::command(), address)))
    }

    /// The answer, or the error's kind and message.
    #[track_caller]
    pub(crate) fn ask(&mut self, order: Order) -> Result<Option<Handle>, String> {
        self.0.say(serde_json::to_string(&order).unwrap());
        serde_json::from_str(&self.0.hear()).unwrap()
    }

    #[track_caller]
    pub(crate) fn put(&mut self, contents: Contents) -> Handle {
        self.ask(Order::Put(contents)).unwrap().unwrap()
    }

    #[track_caller]
    pub(crate) fn get(&mut self, handle: &Handle, contents: Contents) -> Result<(), String> {
        self.ask(Order::Get(handle.clone(), contents)).map(drop)
    }
}

pub(crate) fn connect_to(mut command: Command, address: std::net::SocketAddr) -> Command {
    command.env("YR_DS_WORKER_HOST", address.ip().to_string());
    command.env("YR_DS_WORKER_PORT", address.port().to_string());
    command
}

pub(crate) fn bytes_through_host() -> u64 {
    let copied = ascend_sim::copied();
    copied.to_device + copied.to_host
}

#[derive(Default)]
struct Held {
    owners: Vec<Owner>,
    received: Vec<Tensors>,
    drafts: Vec<yr_transport::Draft>,
}

fn serve() {
    let options = ClientOptions::from_env();
    let is = |temper| std::env::var_os(format!("PEER_IS_{temper}")).is_some();
    let (lease, timeout) = match (is("PATIENT"), is("HASTY")) {
        (true, _) => (PATIENCE, PATIENCE),
        (_, true) => (LEASE, TIMEOUT),
        _ => (LEASE, TIMEOUT * 4),
    };
    let client = options.and_then(|options| options.lease(lease).timeout(timeout).connect());
    let mut held = Held::default();
    while let Some(line) = testkit::hear() {
        let order = serde_json::from_str(&line).unwrap();
        answer(client.clone().and_then(|client| obey(&client, order, &mut held)));
    }
}

fn answer(result: Result<Option<Handle>>) {
    let result = result.map_err(|error| format!("{:?}: {error}", error.kind()));
    testkit::say(serde_json::to_string(&result).unwrap());
}

fn obey(client: &Client, order: Order, held: &mut Held) -> Result<Option<Handle>> {
    let make = |(seed, count, bytes)| patterns(seed, count, bytes);
    let mut put = |tensors: Vec<_>, format| {
        let owner = client.put_with(&tensors, &PutOptions::new().format(format))?;
        let handle = owner.handle().clone();
        held.owners.push(owner);
        Ok(Some(handle))
    };
    match order {
        Order::Put(contents) => return put(make(contents), Format::Packed),
        Order::PutFromNpu(device, contents) => {
            return put(upload(npu(device), &make(contents)), Format::Packed);
        }
        Order::PutUpstream(contents) => return put(make(contents), Format::Upstream),
        Order::GetOn(device, handle, contents) => {
            assert_same(client.get_on(&handle, npu(device))?.as_slice(), &make(contents));
        }
        Order::GetDirect(device, handle, contents) => {
            let before = client.stats().direct_gets;
            let mut received = client.get_on(&handle, npu(device))?.into_vec();
            assert_eq!(client.stats().direct_gets, before + 1);
            assert_same(&received, &make(contents));
            received[0].write_bytes(&vec![0; contents.2])?;
        }
        Order::GetByIpc(device, handle, contents) => {
            let _communicator = cann::HcclReservation::new(device);
            let (gets, bytes) = (client.stats().ipc_gets, bytes_through_host());
            let mut received = client.get_on(&handle, npu(device))?.into_vec();
            assert_eq!(client.stats().ipc_gets, gets + 1);
            assert!(bytes_through_host() - bytes <= ascend_tensor::trial::SAMPLE_BYTES as u64);
            assert_same(&received, &make(contents));
            received[0].write_bytes(&vec![0; contents.2])?;
        }
        Order::LookAfterOffers => {
            let enough = client.stats().requests + 10;
            let has_looked =
                || client.stats().requests > enough || ascend_sim::live().ipc_keys == 0;
            testkit::wait_until("the offers are looked after", has_looked);
        }
        Order::Get(handle, contents) => {
            let received = client.get(&handle)?;
            assert_same(received.as_slice(), &make(contents));
            held.received.push(received);
        }
        Order::Allocate(bytes) => held.drafts.push(client.allocate([("", DType::U8, [bytes])])?),
        Order::PutForEver(contents) => {
            let tensors = make(contents);
            return for_ever(|| client.put(&tensors)?.release());
        }
        Order::GetForEver(handle) => return for_ever(|| client.get_copy(&handle).map(drop)),
        Order::SetValue => client.values().set("peers-value", "{}".to_owned(), None)?,
        Order::Delete(handle) => client.delete(&handle)?,
        Order::Release => held.owners.drain(..).try_for_each(Owner::release)?,
        Order::Drop => held.owners.clear(),
        Order::Detach => drop(held.owners.remove(0).detach(testkit::PATIENCE)?),
        Order::ExitMidCall => exit_mid_call(client),
        Order::Fork => fork(client),
    }
    Ok(None)
}

fn for_ever(round: impl Fn() -> Result<()>) -> Result<Option<Handle>> {
    round()?;
    answer(Ok(None));
    loop {
        round()?;
    }
}

fn exit_mid_call(client: &Client) -> ! {
    for client in vec![client.clone(); 4] {
        let tensors = patterns(0, 1, MIB);
        std::thread::spawn(move || while client.put(&tensors).and_then(Owner::release).is_ok() {});
    }
    testkit::wait_until("the threads are busy", || client.stats().puts >= 8);
    answer(Ok(None));
    std::process::exit(7)
}

fn fork(client: &Client) {
    let mut status = -1;
    // SAFETY: the child makes one refused call and exits; glibc's allocator survives a fork.
    unsafe {
        match libc::fork() {
            0 => {
                let is_refused =
                    client.health_check().is_err_and(|error| error.to_string().contains("fork"));
                libc::exit(if is_refused { 0 } else { 1 })
            }
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    assert_eq!(status, 0);
}

/// Also the entry point of every peer.
#[test]
fn another_process_reads_an_object_and_we_read_its_own() {
    if testkit::role().is_some() {
        return serve();
    }
    let (client, mut peer) = (client(), Peer::start(SHARED.address()));
    let owner = client.put(&patterns(1, 5, MIB)).unwrap();
    peer.get(owner.handle(), (1, 5, MIB)).unwrap();
    assert_same(client.get(&peer.put((2, 5, MIB))).unwrap().as_slice(), &patterns(2, 5, MIB));
    assert!(peer.0.finish().success());
}
