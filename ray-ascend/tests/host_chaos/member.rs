//! How the director reaches an [`Agent`]: in a child process by pipes, or in an actor by Ray.

use std::io::{BufRead, BufReader, Lines, Write};
use std::net::{IpAddr, SocketAddr};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use ray_ascend::ray::{Node, Ray};
use ray_ascend::yr::Client;
use ray_ascend::{actor, store_client};
use testkit::{hear, signal};

use crate::agent::{Agent, Outcome, Reply, Request};
use crate::plan::Role;

/// Tells a child's replies from the test harness's lines.
const MARK: &str = "@reply ";

pub(crate) struct Member {
    pub(crate) role: Role,
    pub(crate) address: IpAddr,
    line: Line,
    is_dismissed: AtomicBool,
    is_aborted: AtomicBool,
}

enum Line {
    /// Not a `testkit::Process`, which takes its child's death for a failure of the test.
    Pipes {
        child: Child,
        input: Mutex<Option<ChildStdin>>,
        output: Mutex<Output>,
    },
    Actor(OnRayHandle),
}

type Output = Lines<BufReader<ChildStdout>>;

impl Member {
    /// `command` must run [`serve`] on the host of `store`.
    pub(crate) fn process(role: Role, mut command: Command, store: SocketAddr) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut input = child.stdin.take().unwrap();
        writeln!(input, "{}", serde_json::to_string(&(role, store)).unwrap()).unwrap();
        let output = Mutex::new(BufReader::new(child.stdout.take().unwrap()).lines());
        let line = Line::Pipes { child, input: Mutex::new(Some(input)), output };
        Self::new(role, store.ip(), line)
    }

    pub(crate) fn actor(role: Role, ray: &Ray, node: &Node) -> Self {
        let line = Line::Actor(OnRay::remote(role).on_node(node).spawn(ray).unwrap());
        Self::new(role, node.address.parse().unwrap(), line)
    }

    fn new(role: Role, address: IpAddr, line: Line) -> Self {
        Self { role, address, line, is_dismissed: false.into(), is_aborted: false.into() }
    }

    pub(crate) fn call(&self, request: &Request) -> Reply {
        self.try_call(request)
            .unwrap_or_else(|why| Reply { outcome: Outcome::NoReply(why), took: Duration::ZERO })
    }

    /// A child ends after its present call. An actor is no longer waited for, since Ray takes long
    /// to notice that a node has vanished.
    pub(crate) fn dismiss(&self) {
        self.is_dismissed.store(true, Ordering::SeqCst);
        if let Line::Pipes { input, .. } = &self.line {
            input.lock().unwrap().take();
        }
    }

    /// Ends its present call too, for when the test has failed.
    pub(crate) fn abort(&self) {
        self.is_aborted.store(true, Ordering::SeqCst);
        self.dismiss();
        if let Line::Pipes { child, .. } = &self.line {
            signal(child.id(), libc::SIGKILL);
        }
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.is_aborted.load(Ordering::SeqCst)
    }

    fn try_call(&self, request: &Request) -> Result<Reply, String> {
        match &self.line {
            Line::Pipes { input, output, .. } => {
                let text = serde_json::to_string(request).unwrap();
                let sent = input.lock().unwrap().as_mut().map(|input| writeln!(input, "{text}"));
                sent.ok_or("it was dismissed")?.map_err(|error| error.to_string())?;
                let mut output = output.lock().unwrap();
                let mut lines = output.by_ref().map_while(Result::ok);
                let reply = lines.find_map(|line| Some(line.strip_prefix(MARK)?.to_owned()));
                serde_json::from_str(&reply.ok_or("its process ended")?)
                    .map_err(|error| error.to_string())
            }
            Line::Actor(actor) => {
                let reply = actor.serve(request.clone());
                while !reply.is_ready() {
                    if self.is_dismissed.load(Ordering::SeqCst) {
                        return Err("it was dismissed".to_owned());
                    }
                    thread::sleep(Duration::from_millis(20));
                }
                reply.get().map_err(|error| error.to_string())
            }
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.dismiss();
        if let Line::Pipes { child, .. } = &mut self.line {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// The life of a child. It keeps its one client through every fault, as a user's program would.
pub(crate) fn serve() {
    let (role, store): (Role, SocketAddr) = serde_json::from_str(&hear().unwrap()).unwrap();
    let client = Client::connect(store).map_err(|error| error.to_string());
    let mut agent = Agent::new(role);
    while let Some(request) = hear() {
        let reply = agent.serve(|| client.clone(), serde_json::from_str(&request).unwrap());
        println!("\n{MARK}{}", serde_json::to_string(&reply).unwrap());
    }
}

struct OnRay(Agent);

#[actor]
impl OnRay {
    fn new(role: Role) -> Self {
        Self(Agent::new(role))
    }

    fn serve(&mut self, request: Request) -> Reply {
        self.0.serve(|| store_client().map_err(|error| error.to_string()), request)
    }
}
