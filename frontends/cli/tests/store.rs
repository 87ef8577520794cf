//! `ray-ascend store`, as a user runs it.

use std::collections::BTreeMap;
use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::symlink;
use std::process::{Command, Output};

use ray_ascend::{DType, Tensor, safetensors};
use tempfile::TempDir;
use testkit::{Process, signal, wait_until};
use tether::ReservedPort;

struct Store {
    server: Process,
    port: String,
    _reserved: ReservedPort,
    folder: TempDir,
}

impl Store {
    /// Also writes `model`, a small file.
    fn serve() -> Self {
        let _reserved = ReservedPort::new(Ipv4Addr::LOCALHOST.into()).unwrap();
        let port = _reserved.number.to_string();
        let mut serve = Command::new(env!("CARGO_BIN_EXE_ray-ascend"));
        serve.args(["store", "serve", "--size-mb", "64", "--port", &port]);
        let mut server = Process::spawn(serve);
        assert_eq!(server.line(), "ready");

        let folder = tempfile::tempdir().unwrap();
        let tensors = [
            ("权重", Tensor::from_vec((0..600).collect::<Vec<i32>>(), &[20, 30]).unwrap()),
            ("scalar", Tensor::from_slice(&[1.5f64], &[]).unwrap()),
            ("empty", Tensor::zeros(DType::BF16, &[0, 3]).unwrap()),
        ];
        let tensors = tensors.iter().map(|(name, tensor)| (name, tensor));
        let metadata = BTreeMap::from([("format".to_owned(), "pt".to_owned())]);
        safetensors::save(folder.path().join("model"), tensors, &metadata).unwrap();
        Self { server, port, _reserved, folder }
    }

    fn run(&self, arguments: &[&str]) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ray-ascend"));
        command.env("YR_DS_WORKER_HOST", "127.0.0.1").env("YR_DS_WORKER_PORT", &self.port);
        command.current_dir(&self.folder).arg("store").args(arguments).output().unwrap()
    }

    #[track_caller]
    fn succeeds(&self, arguments: &[&str]) -> String {
        let output = self.run(arguments);
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn fails(&self, arguments: &[&str], code: i32, words: &str) {
        let output = self.run(arguments);
        let has_words = String::from_utf8_lossy(&output.stderr).contains(words);
        assert!(
            output.status.code() == Some(code) && has_words && output.stdout.is_empty(),
            "{output:?}"
        );
    }

    fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.folder.path().join(file)).unwrap()
    }
}

#[test]
fn a_file_comes_back_the_same_until_it_is_deleted_or_expires() {
    let store = Store::serve();
    let handle = store.succeeds(&["put", "model"]);
    assert_eq!(handle.lines().count(), 1);
    store.succeeds(&["get", &handle, "-o", "copy"]);
    assert_eq!(store.read("copy"), store.read("model"));
    store.succeeds(&["delete", &handle]);
    store.fails(&["get", &handle, "-o", "copy"], 1, "not in the store");
    assert_eq!(store.read("copy"), store.read("model"));

    let brief = store.succeeds(&["put", "model", "--ttl", "1"]);
    wait_until("the object expires", || {
        !store.run(&["get", &brief, "-o", "copy"]).status.success()
    });
}

#[test]
fn a_cached_folder_of_shards_is_put_as_its_index_says_and_a_get_spares_its_blobs() {
    let store = Store::serve();
    let at = |name: &str| store.folder.path().join(name);
    let extra = Tensor::from_slice(&[7u8, 8, 9], &[3]).unwrap();
    safetensors::save(at("blob"), [("extra", &extra), ("stale", &extra)], &BTreeMap::new())
        .unwrap();
    fs::create_dir(at("snapshot")).unwrap();
    symlink("../model", at("snapshot/a")).unwrap();
    symlink("../blob", at("snapshot/b")).unwrap();
    let index = r#"{"weight_map": {"权重": "a", "extra": "b"}}"#;
    fs::write(at("snapshot/model.safetensors.index.json"), index).unwrap();

    let mut handle = String::new();
    for (source, format) in
        [("snapshot", "upstream"), ("snapshot/model.safetensors.index.json", "packed")]
    {
        handle = store.succeeds(&["put", source, "--format", format]);
        store.succeeds(&["get", &handle, "-o", "copy"]);
        let copy = safetensors::load(at("copy")).unwrap().tensors;
        assert!(copy.keys().eq(["extra", "权重"]));
        assert_eq!(copy["extra"].to_bytes().unwrap(), [7, 8, 9]);
        assert_eq!(copy["权重"].to_vec::<i32>().unwrap(), Vec::from_iter(0..600));
    }

    let blob = store.read("blob");
    store.succeeds(&["get", &handle, "-o", "snapshot/b"]);
    assert_eq!((store.read("blob"), store.read("snapshot/b")), (blob, store.read("copy")));
    symlink("/proc/self/fd/1", at("stdout")).unwrap();
    assert_eq!(store.run(&["get", &handle, "-o", "stdout"]).stdout, store.read("copy"));

    fs::remove_file(at("model")).unwrap();
    store.fails(&["put", "snapshot"], 1, r#"shard "a": it is missing"#);
}

#[test]
fn stats_show_what_the_store_holds() {
    let store = Store::serve();
    store.succeeds(&["put", "model"]);
    let address = format!("127.0.0.1:{}", store.port);
    let stats = || {
        serde_json::from_str::<serde_json::Value>(&store.succeeds(&["stats", "--json"])).unwrap()
            [&address]
            .take()
    };
    wait_until("the worker reports the object", || stats()["buffers"] == 1);
    assert!(stats()["capacity_bytes"] == 64 << 20 && stats()["used_bytes"].as_u64() >= Some(2408));
    assert!(store.succeeds(&["stats"]).contains(&format!("{address}: 0 of 64 MiB used")));
}

#[test]
fn upstreams_layout_has_a_key_for_each_name() {
    let store = Store::serve();
    let handle = store.succeeds(&["put", "model", "--format", "upstream"]);
    let parsed: BTreeMap<String, BTreeMap<String, String>> = serde_json::from_str(&handle).unwrap();
    assert!(parsed["keys"].keys().eq(["empty", "scalar", "权重"]));

    fs::write(store.folder.path().join("handle"), &handle).unwrap();
    store.succeeds(&["get", "handle", "-o", "copy"]);
    let [model, copy] = ["model", "copy"].map(|file| {
        let tensors = safetensors::load(store.folder.path().join(file)).unwrap().tensors;
        let describe =
            |(name, tensor): (_, Tensor)| (name, format!("{tensor:?}"), tensor.to_bytes().unwrap());
        tensors.into_iter().map(describe).collect::<Vec<_>>()
    });
    assert_eq!(copy, model);
    store.succeeds(&["delete", &handle]);
    store.fails(&["get", &handle, "-o", "copy"], 1, "not in the store");
}

#[test]
fn bad_input_is_explained_and_the_server_ends_cleanly() {
    let store = Store::serve();
    store.fails(&["put", "absent"], 1, "Check the path");
    store.fails(&["put", "model", "--ttl", "0"], 2, "--ttl");
    store.fails(&["get", "{version: 1}", "-o", "copy"], 1, "single quotes");
    store.fails(&["serve", "--port", &store.port], 1, "in use");

    signal(store.server.id(), libc::SIGTERM);
    wait_until("the worker ends", || {
        TcpStream::connect(format!("127.0.0.1:{}", store.port)).is_err()
    });
    store.fails(&["put", "model"], 1, "Failed to initialize YuanRong Datasystem client");
    assert!(store.server.finish().success());
}
