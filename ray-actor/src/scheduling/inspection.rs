//! Finds out which nodes can run this program, by running `inspect_node.py` on each. Every node can run
//! Python, so this harms none.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;

use super::selector::{GROUP_LABEL, Selector};
use super::survey::{Obstacle, Survey};
use crate::envelope::{self, Encoded};
use crate::error::Result;
use crate::launch::Launch;
use crate::native::{Callee, Native, Options, Passed, Target};
use crate::records::{self, Node};
use crate::reference::Reference;

/// The name and the text of the module, for the package.
pub(crate) const MODULE: (&str, &str) = ("ray_ascend_inspect", include_str!("inspect_node.py"));
/// How long a survey waits for a node's answer. It is left out until that comes.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// The pause before an inspection that Ray could not carry out is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(10);
/// So many hex digits tell nodes apart, and a thousand nodes then fit in one variable.
const ID_DIGITS: usize = 16;
const MOST_NODES_PASSED_ON: usize = 1000;

pub(crate) struct Inspector {
    native: Arc<Native>,
    launch: Launch,
    /// By node id.
    inspections: Mutex<BTreeMap<String, Inspection>>,
    latest: Mutex<Option<(Instant, Arc<Survey>)>>,
}

/// For a usable node, whether its ray-cpp came with its image.
type Verdict = Result<bool, Obstacle>;

enum Inspection {
    Running { answer: Arc<Reference>, since: Instant },
    Failed { obstacle: Obstacle, at: Instant },
    Done(Verdict),
}

/// What `inspect_node.py` returns.
#[derive(Deserialize)]
struct Findings {
    node_id: String,
    architecture: String,
    ray_cpp: Option<String>,
    has_cpp_workers: bool,
    is_from_image: bool,
    trial_failure: Option<String>,
}

impl Inspector {
    pub(crate) fn new(native: &Arc<Native>, launch: &Launch) -> Self {
        let (inspections, latest) = Default::default();
        Self { native: Arc::clone(native), launch: launch.clone(), inspections, latest }
    }

    /// Lists the nodes, and waits for the inspection of any that is new.
    pub(crate) fn survey(&self) -> Result<Arc<Survey>> {
        self.survey_waiting(ANSWER_TIMEOUT)
    }

    /// A survey that may be a second old, and counts nodes that are being inspected as unusable.
    pub(super) fn quick_survey(&self) -> Result<Arc<Survey>> {
        let latest = self.latest.lock().clone();
        match latest.filter(|(made, _)| made.elapsed() < Duration::from_secs(1)) {
            Some((_, survey)) => Ok(survey),
            None => self.survey_waiting(Duration::ZERO),
        }
    }

    /// Like [`Inspector::survey`], but waits for a node only until `patience` after it was asked.
    pub(crate) fn survey_waiting(&self, patience: Duration) -> Result<Arc<Survey>> {
        let nodes = records::nodes(&self.native)?;
        // Ask every new node before waiting for any.
        for node in nodes.iter().filter(|node| self.inherited(node).is_none()) {
            self.start_unless_known(node)?;
        }
        let mut survey = Survey::default();
        for mut node in nodes {
            match self.inherited(&node).map_or_else(|| self.verdict(&node, patience), Ok) {
                Ok(is_from_image) => {
                    // If ray-cpp was added by hand, the next node of its group may lack it.
                    node.labels.retain(|label, _| is_from_image || label != GROUP_LABEL);
                    survey.usable.push(node);
                }
                Err(obstacle) => survey.unusable.push((node, obstacle)),
            }
        }
        let survey = Arc::new(survey);
        *self.latest.lock() = Some((Instant::now(), Arc::clone(&survey)));
        Ok(survey)
    }

    /// The launch for a new worker process, with what this process knows of the nodes.
    pub(crate) fn launch_with_verdicts(&self) -> Launch {
        let mut launch = self.launch.clone();
        if let (Some(_), Some((_, survey))) = (&launch.package, &*self.latest.lock()) {
            let entry = |node: &Node| {
                Some((node.id.get(..ID_DIGITS)?.to_owned(), node.labels.contains_key(GROUP_LABEL)))
            };
            launch.usable_nodes =
                survey.usable.iter().filter_map(entry).take(MOST_NODES_PASSED_ON).collect();
        }
        launch
    }

    /// The [`Verdict`] on a node that is known to be usable without an inspection.
    fn inherited(&self, node: &Node) -> Option<bool> {
        let passed_on = || self.launch.usable_nodes.get(node.id.get(..ID_DIGITS)?).copied();
        if self.launch.package.is_none() { Some(false) } else { passed_on() }
    }

    fn start_unless_known(&self, node: &Node) -> Result<()> {
        let mut inspections = self.inspections.lock();
        match inspections.get(&node.id) {
            Some(Inspection::Failed { at, .. }) if at.elapsed() > RETRY_PAUSE => (),
            Some(_) => return Ok(()),
            None => (),
        }
        let variables =
            self.launch.has_program().then(|| self.launch.exec_variable(&BTreeMap::new()));
        let payload =
            envelope::encode(&variables.transpose()?).map_err(envelope::unserializable)?;
        let argument = envelope::python_argument(Encoded { payload, ..Encoded::default() })?;
        let uris: Vec<_> = self.launch.package.iter().map(|package| &package.uri).collect();
        let options = Options {
            runtime_env: json!({"py_modules": uris}),
            task_fields: Selector::only([node]).task_fields(&self.launch),
            ..Options::default()
        };
        // Ray 2.48 takes calls of one function to be alike, whatever their selectors. It would run
        // one where another has just run, or queue it behind one whose node has died.
        let (module, function) = (MODULE.0.to_owned(), format!("inspect_{}", node.id));
        let callee = Callee { module, class: String::new(), function };
        let passed = Passed::to_python(&argument);
        let id = self.native.submit(Target::Function(&options), &callee, &passed)?;
        let answer = Reference::to_result(&self.native, id);
        inspections.insert(node.id.clone(), Inspection::Running { answer, since: Instant::now() });
        Ok(())
    }

    fn verdict(&self, node: &Node, patience: Duration) -> Verdict {
        let see_logs = "Look in its raylet.out and runtime_env_agent.log";
        let silent = || Obstacle::new("has not answered its inspection yet", see_logs);
        let (answer, since) = match self.inspections.lock().get(&node.id) {
            Some(Inspection::Running { answer, since }) => (Arc::clone(answer), *since),
            Some(Inspection::Failed { obstacle, .. }) => return Err(obstacle.clone()),
            Some(Inspection::Done(verdict)) => return verdict.clone(),
            None => return Err(silent()),
        };
        let findings = match answer.get(patience.saturating_sub(since.elapsed())) {
            Ok(None) => return Err(silent()),
            Ok(Some(bytes)) => envelope::decode(&envelope::python_result(&bytes).payload)
                .map_err(|cause| cause.to_string()),
            Err(error) => Err(error.to_string()),
        };
        let inspection = match findings {
            Ok(findings) => Inspection::Done(self.judge(node, findings)),
            Err(error) => {
                let error = error.lines().last().unwrap_or_default();
                let obstacle = Obstacle::new(format!("could not be inspected ({error})"), see_logs);
                Inspection::Failed { obstacle, at: Instant::now() }
            }
        };
        self.inspections.lock().insert(node.id.clone(), inspection);
        self.verdict(node, Duration::ZERO)
    }

    fn judge(&self, node: &Node, findings: Findings) -> Verdict {
        let Findings { architecture, ray_cpp, has_cpp_workers, .. } = findings;
        let Launch { ray_version, program, package, .. } = &self.launch;
        let install = format!(
            "Run `pip install ray-cpp=={ray_version}` in the environment of that node's Ray, and \
             start the node again"
        );
        let obstacle = if findings.node_id != node.id {
            let tested = ray_sys::SDK.tested.join(", ");
            let fix = format!("Use a tested version of Ray: {tested}");
            Obstacle::new("cannot be chosen, as this Ray ignores our choice of node", fix)
        } else if architecture != ARCH {
            let fix = format!("To use it, build for {architecture} and run the driver there");
            Obstacle::new(format!("is {architecture}, and this program is for {ARCH}"), fix)
        } else if !has_cpp_workers && ray_cpp.is_none() {
            Obstacle::new("lacks ray-cpp", install)
        } else if let Some(other) = ray_cpp.filter(|version| version != ray_version) {
            Obstacle::new(format!("has ray-cpp {other} beside Ray {ray_version}"), install)
        } else if !has_cpp_workers {
            Obstacle::new("was started before ray-cpp was installed", "Start that node again")
        } else {
            let Some(failure) = findings.trial_failure else { return Ok(findings.is_from_image) };
            match package.as_ref().and_then(|package| package.lacks_program.as_ref()) {
                Some(reason) => Obstacle::new(
                    format!("cannot start the program ({failure}), which {reason}"),
                    format!("Strip it, or give every node this build at {}", program.display()),
                ),
                None => Obstacle::new(
                    format!("cannot start the program ({failure})"),
                    "Build the program on that node's system, and give the node the libraries \
                     that it links",
                ),
            }
        };
        Err(Obstacle { has_cpp_workers, ..obstacle })
    }
}
