//! `hf:` names, against a mock of the hub on the loopback interface.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use crate::{Folder, Ran, floats, onnx};

/// The SHA-256 digest of [`weights`], which is the etag of a large file.
const DIGEST: &str = "8e628779e6a74ee0b36991c10158f63cafec7d340ad4e075592502c8708524dd";

fn weights() -> Vec<u8> {
    floats(&[3], &[1.0, 2.0, 3.0]).bytes().to_vec()
}

/// What goes wrong in one download of the weights.
#[derive(Clone, Copy, Debug)]
enum Fault {
    ErrorPage,
    /// The connection ends after five bytes.
    BreaksOff,
    /// Nothing comes for a long time.
    Silence,
    WrongBytes,
}

#[derive(Default)]
struct Script {
    faults: VecDeque<Fault>,
    is_down: bool,
    /// The head of each request for the bytes of the weights.
    downloads: Vec<String>,
}

/// The hub, with a second server for its large files.
struct Hub {
    endpoint: String,
    script: Arc<Mutex<Script>>,
    folder: Folder,
}

impl Hub {
    fn new(faults: &[Fault]) -> Self {
        let script = Arc::new(Mutex::new(Script { faults: faults.to_vec().into(), ..Script::default() }));
        let shared = script.clone();
        let storage = serve(move |head, stream| send_weights(&shared, head, stream));
        let shared = script.clone();
        let endpoint = serve(move |head, stream| answer(shared.lock().unwrap().is_down, &storage, head, stream));
        let folder = Folder::new();
        folder.save("x.npy", &[("", floats(&[3], &[-10.0, 10.0, 20.0]))]);
        Self { endpoint, script, folder }
    }

    fn command(&self, model: &str) -> Command {
        let mut command = self.folder.command(&format!("run {model} --input x.npy --output y.npy --device cpu"));
        command.env_clear().env("HF_HOME", self.folder.path("home")).env("HF_ENDPOINT", &self.endpoint);
        command.env("HF_HUB_DOWNLOAD_TIMEOUT", "1");
        command
    }

    fn run(&self, model: &str, variables: &[(&str, &str)]) -> Ran {
        Ran::of(self.command(model).envs(variables.iter().copied()))
    }

    #[track_caller]
    fn adds(&self, variables: &[(&str, &str)]) {
        self.run("hf:ann/adder", variables).succeeds();
        assert_eq!(self.folder.load("y.npy"), [floats(&[3], &[-9.0, 12.0, 23.0])]);
    }

    fn blob(&self) -> PathBuf {
        self.folder.path(&format!("home/hub/models--ann--adder/blobs/{DIGEST}"))
    }

    fn downloads(&self) -> Vec<String> {
        self.script.lock().unwrap().downloads.clone()
    }
}

/// Starts a server that gives `respond` the head of each request in lower case, and returns its address.
fn serve(respond: impl Fn(&str, TcpStream) + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let respond = Arc::new(respond);
    let address = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head = lines.collect::<Vec<_>>().join("\n").to_lowercase();
            let respond = respond.clone();
            thread::spawn(move || respond(&head, stream));
        }
    });
    address
}

fn send(mut stream: TcpStream, status: &str, headers: &str, length: usize, body: &[u8]) {
    let head = format!("HTTP/1.1 {status}\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n");
    let _client_may_have_left = stream.write_all(&[head.as_bytes(), body].concat());
}

fn answer(is_down: bool, storage: &str, head: &str, stream: TcpStream) {
    let commit = format!("X-Repo-Commit: {}\r\n", "c".repeat(40));
    let (status, tag, body) = match head.split(' ').nth(1).unwrap_or_default() {
        _ if is_down => ("503 Service Unavailable", "", Vec::new()),
        "/ann/adder/resolve/main/onnx/model.onnx" => ("200 OK", "adder", onnx::external_weights()),
        "/ann/adder/resolve/main/onnx/weights.bin" => {
            let link = format!("{commit}X-Linked-Etag: \"{DIGEST}\"\r\nX-Linked-Size: 12\r\nLocation: {storage}/1\r\n");
            return send(stream, "302 Found", &link, 0, &[]);
        }
        "/ann/plain/resolve/v2/model.onnx" | "/ann/plain/resolve/refs%2fpr%2f1/model.onnx" => {
            ("200 OK", "plain", onnx::unary("Relu"))
        }
        "/ann/private/resolve/main/onnx/model.onnx" if head.contains("authorization: bearer secret") => {
            ("200 OK", "plain", onnx::unary("Relu"))
        }
        path if path.starts_with("/ann/private/") => ("401 Unauthorized", "", Vec::new()),
        _ => ("404 Not Found", "", Vec::new()),
    };
    let headers = format!("{commit}ETag: \"{tag}\"\r\n");
    send(stream, status, &headers, body.len(), if head.starts_with("head") { &[] } else { &body });
}

fn send_weights(script: &Mutex<Script>, head: &str, stream: TcpStream) {
    let fault = {
        let mut script = script.lock().unwrap();
        script.downloads.push(head.into());
        script.faults.pop_front()
    };
    match fault {
        Some(Fault::ErrorPage) => send(stream, "500 Internal Server Error", "", 12, b"<p>oops!</p>"),
        Some(Fault::BreaksOff) => send(stream, "200 OK", "", 12, &weights()[..5]),
        Some(Fault::Silence) => thread::sleep(Duration::from_secs(60)),
        Some(Fault::WrongBytes) => send(stream, "200 OK", "", 12, &[7; 12]),
        None if head.contains("range: bytes=5-") => {
            send(stream, "206 Partial Content", "Content-Range: bytes 5-11/12\r\n", 7, &weights()[5..]);
        }
        None => send(stream, "200 OK", "", 12, &weights()),
    }
}

const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

#[test]
fn models_come_with_their_data_and_then_work_offline() {
    let hub = Hub::new(&[]);
    hub.run("hf:ann/adder", OFFLINE).fails_with(&["hf:ann/adder", "HF_HUB_OFFLINE"]);
    for variables in [&[], OFFLINE, &[]] {
        hub.adds(variables);
        for name in ["hf:ann/plain@v2", "hf:ann/plain@refs/pr/1", "hf:ann/plain@refs/pr/1/model.onnx"] {
            hub.run(name, variables).succeeds();
            assert_eq!(hub.folder.load("y.npy"), [floats(&[3], &[0.0, 10.0, 20.0])]);
        }
    }
    assert_eq!(hub.downloads().len(), 1);
    hub.run("hf:ann/plain@v2/other.onnx", &[]).fails_with(&["no other.onnx"]);
    hub.run("hf:ann", &[]).fails_with(&["hf:OWNER/REPO"]);

    hub.script.lock().unwrap().is_down = true;
    hub.adds(&[]);
    hub.run("hf:ann/plain@v2", &[]).succeeds();
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let hub = Hub::new(&[]);
    hub.run("hf:ann/private", &[]).fails_with(&["HF_TOKEN"]);
    hub.run("hf:ann/private", &[("HF_TOKEN", "secret")]).succeeds();
    hub.adds(&[("HF_TOKEN", "secret")]);
    assert!(!hub.downloads()[0].contains("secret"));
}

#[test]
fn a_download_is_tried_again_and_resumed() {
    let hub = Hub::new(&[Fault::WrongBytes, Fault::Silence, Fault::BreaksOff]);
    hub.adds(&[]);
    assert!(hub.downloads()[3].contains("range: bytes=5-"), "{:?}", hub.downloads());
}

#[test]
fn a_failed_download_is_not_kept() {
    let hub = Hub::new(&[Fault::ErrorPage; 4]);
    hub.run("hf:ann/adder", &[]).fails_with(&["weights.bin", "500"]);
    assert!(!hub.blob().exists());
    hub.adds(&[]);
}

#[test]
fn a_corrupt_cache_is_repaired() {
    let hub = Hub::new(&[]);
    hub.adds(&[]);
    for corrupt in ["<p>oops!</p>", "<p>a longer page</p>"] {
        fs::remove_file(hub.blob()).unwrap();
        fs::write(hub.blob(), corrupt).unwrap();
        hub.run("hf:ann/adder", OFFLINE).fails_with(&["no intact"]);
        hub.adds(&[]);
    }
    fs::write(hub.blob().with_file_name("adder"), "<p>oops!</p>").unwrap();
    hub.adds(&[]);
}

#[test]
fn a_second_process_waits_for_the_first() {
    let hub = Hub::new(&[]);
    let name = format!("home/hub/.locks/models--ann--adder/{DIGEST}.lock");
    hub.folder.write(&name, "");
    let lock = fs::File::open(hub.folder.path(&name)).unwrap();
    lock.lock().unwrap();
    thread::scope(|scope| {
        let second = scope.spawn(|| hub.adds(&[]));
        thread::sleep(Duration::from_secs(2));
        assert!(!second.is_finished());
        fs::create_dir_all(hub.blob().with_file_name("")).unwrap();
        fs::write(hub.blob(), weights()).unwrap();
        lock.unlock().unwrap();
    });
    assert!(hub.downloads().is_empty());
}
