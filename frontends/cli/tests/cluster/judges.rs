//! What we print must mean the same to Ray's autoscaler, and to `ray start` through bash.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use testkit::PATIENCE;
use tether::{Tether, free_ports};

use crate::check::{BADLY_QUOTED, FAULTY, WELL_QUOTED, cluster, findings, mend};
use crate::generate::generate;
use crate::support::{program, run, tree};

pub(crate) const TOKEN: &str = "private";
const ODD_NAME: &str = "a $(echo b) `c`;*";

/// A program of the environment that holds Ray in `lib/python3.x/site-packages/ray`.
fn beside_ray(name: &str) -> PathBuf {
    ray_sys::SDK.find().unwrap().root.ancestors().nth(4).unwrap().join("bin").join(name)
}

/// Has bash start a head with these flags, and returns it with its port.
pub(crate) fn start_ray(flags: &str) -> (Tether, u16) {
    let mut node = Tether::new("ray").unwrap();
    let [port] = free_ports(Ipv4Addr::LOCALHOST.into()).unwrap();
    let script = format!(
        r#""$0" start --head --block --node-ip-address=127.0.0.1 --port={port} --temp-dir="$PWD" \
           --include-dashboard=false --disable-usage-stats --num-cpus=0 \
           --object-store-memory=80000000 {flags}"#
    );
    let mut bash = Command::new("bash");
    bash.args(["-c", &script]).arg(beside_ray("ray")).env("HOME", node.folder());
    // Without this, Ray swaps a loopback address for the machine's outward one.
    bash.env("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0");
    node.spawn(bash.env("RAY_AUTH_MODE", "token").env("RAY_AUTH_TOKEN", TOKEN)).unwrap();
    let written_last = node.folder().join("ray_current_cluster");
    node.wait_until(2 * PATIENCE, || written_last.exists().then_some(())).unwrap();
    (node, port)
}

/// The resources that `ray start` gives its raylet, when bash reads these flags.
fn started_with(flags: &str) -> Value {
    let (node, _) = start_ray(flags);

    let folder = node.folder().to_str().unwrap();
    let list = node.wait_until(PATIENCE, || {
        fs::read_dir("/proc").unwrap().flatten().find_map(|process| {
            let arguments = fs::read_to_string(process.path().join("cmdline")).ok()?;
            let mut ours = Some(&arguments).filter(|all| all.contains(folder))?.split('\0');
            ours.find_map(|flag| flag.strip_prefix("--static_resource_list=")).map(str::to_owned)
        })
    });
    let list = list.unwrap();
    let list = Vec::from_iter(list.split(','));
    let declared = list.chunks(2).filter(|pair| {
        !pair[0].starts_with("node:")
            && !["CPU", "memory", "object_store_memory"].contains(&pair[0])
    });
    Value::from_iter(declared.map(|pair| (pair[0], pair[1].parse::<f64>().unwrap() as u64)))
}

#[test]
fn ray_and_its_autoscaler_get_the_intended_resources() {
    let (npu, dcu) = (json!({"NPU": 1}), json!({"DCU": 2, "GPU": 2}));
    let racked = json!({"NPU": 1, "rack": 2});
    let odd = format!(r#"'{{"NPU": 1, "{ODD_NAME}": 2}}'"#);
    let mut cases = vec![
        (generate(&[]).out, vec![json!({}), npu.clone()]),
        (generate(&["--accelerator=dcu", "--devices=2"]).out, vec![json!({}), dcu.clone()]),
        (
            mend(FAULTY),
            vec![json!({}), npu.clone(), racked.clone(), npu.clone(), dcu.clone(), dcu.clone()],
        ),
        (mend(&cluster(r#"'{"NPU":1,"rack":2}'"#)), vec![racked]),
        (mend(&cluster(&odd)), vec![json!({"NPU": 1, ODD_NAME: 2})]),
    ];
    let values = BADLY_QUOTED.iter().map(|(value, _)| value).chain(&WELL_QUOTED);
    cases.extend(values.map(|value| (mend(&cluster(value)), vec![npu.clone()])));
    let (manifests, intended): (Vec<_>, Vec<_>) = cases.into_iter().unzip();

    let mut python = Command::new(beside_ray("python3"));
    let judged = run(python.args(["-c", include_str!("judge.py")]), manifests.join("---\n"));
    assert_eq!(judged.code, 0, "{}", judged.err);
    let groups = judged.out.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let groups = Vec::from_iter(groups);
    assert_eq!(
        Vec::from_iter(groups.iter().map(|group| group["resources"].clone())),
        intended.concat()
    );

    let flags_of =
        |group: &Value| (group["flags"].as_str().unwrap().to_owned(), group["resources"].clone());
    let mut flags = BTreeMap::from_iter(groups.iter().map(flags_of));
    flags.remove("");
    let cards = (128..130).flat_map(|n| {
        [format!("dev/dri/renderD{n}"), format!("sys/class/drm/renderD{n}/device/vendor=0x1d94")]
    });
    for (root, resources) in
        [(tree(["dev/davinci3"]), npu), (tree(cards.chain(["dev/kfd".into()])), dcu)]
    {
        let printed = run(program(&["resources", "--sysroot"]).arg(root.path()), "").out;
        let line = printed.lines().map(str::trim).find(|line| line.starts_with("--")).unwrap();
        flags.insert(line.to_owned(), resources);
    }
    for (flags, resources) in flags {
        assert_eq!(started_with(&flags), resources, "{flags}");
    }
}

#[test]
fn a_quoting_has_a_finding_exactly_when_bash_or_the_autoscaler_breaks_on_it() {
    let quotes = ["", "'", "\"", "\\\"", "\\'"];
    let pairs = quotes.iter().flat_map(|first| quotes.map(|second| (*first, second)));
    let values = pairs.flat_map(|(open, close)| {
        quotes.into_iter().flat_map(move |q| {
            ["", " ", "\\ "].map(|gap| format!("{open}{{{q}NPU{q}:{gap}1,{q}b{q}:2}}{close}"))
        })
    });
    let values = Vec::from_iter(values);
    let manifests = Vec::from_iter(values.iter().map(|value| cluster(&json!(value).to_string())));
    let length = manifests[0].lines().count() as u64 + 1;
    let found = findings(manifests.join("---\n"));

    let intended = Some(json!({"NPU": 1, "b": 2}));
    for (index, value) in (0..).zip(&values) {
        let script = format!("printf '%s\\n' --resources={value}");
        let arguments = run(Command::new("bash").args(["-c", &script]), "").out;
        let started = arguments.strip_prefix("--resources=").map(serde_json::from_str);
        let scaled = serde_json::from_str(&value[1..value.len() - 1].replace('\\', ""));
        let works = started.and_then(Result::ok) == intended && scaled.ok() == intended;
        assert_eq!(found.iter().all(|(line, _)| line / length != index), works, "{value}");
    }
    let mended = mend(&manifests.join("---\n"));
    assert_eq!(mended.matches("NPU").count(), values.len());
}
