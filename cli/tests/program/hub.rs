//! `hf:` names, against a stand-in for the hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use crate::{Folder, Ran, floats, onnx};

fn answer(mut stream: TcpStream) {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let request: Vec<&str> = lines.first().map_or(Vec::new(), |line| line.split(' ').collect());
    let [method, path, _] = request[..] else { return };
    let (status, tag, body) = match path {
        "/ann/adder/resolve/main/onnx/model.onnx" => ("200 OK", "adder", onnx::external_weights()),
        "/ann/adder/resolve/main/onnx/weights.bin" => {
            ("200 OK", "weights", floats(&[3], &[1.0, 2.0, 3.0]).bytes().to_vec())
        }
        "/ann/plain/resolve/v2/model.onnx" => ("200 OK", "plain", onnx::unary("Relu")),
        _ if path.starts_with("/ann/private/") => ("401 Unauthorized", "", Vec::new()),
        _ => ("404 Not Found", "", Vec::new()),
    };
    let (commit, length) = ("c".repeat(40), body.len());
    let head = format!(
        "HTTP/1.1 {status}\r\nETag: \"{tag}\"\r\nX-Repo-Commit: {commit}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
    );
    stream.write_all(&[head.as_bytes(), if method == "HEAD" { &[] } else { &body }].concat()).unwrap();
}

#[test]
fn models_come_with_their_data_and_then_work_offline() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || listener.incoming().flatten().for_each(answer));
    let folder = Folder::new();
    let run = |model: &str, offline: &str| {
        let mut command = folder.command(&format!("run {model} --input x.npy --output y.npy --device cpu"));
        command.env_clear().env("HF_HOME", folder.path("home")).env("HF_ENDPOINT", &endpoint);
        Ran::of(command.env("HF_HUB_OFFLINE", offline))
    };
    folder.save("x.npy", &[("", floats(&[3], &[-10.0, 10.0, 20.0]))]);

    run("hf:ann/adder", "1").fails_with(&["hf:ann/adder", "HF_HUB_OFFLINE"]);
    for offline in ["0", "1"] {
        run("hf:ann/adder", offline).succeeds();
        assert_eq!(folder.load("y.npy"), [floats(&[3], &[-9.0, 12.0, 23.0])]);
        run("hf:ann/plain@v2", offline).succeeds();
        assert_eq!(folder.load("y.npy"), [floats(&[3], &[0.0, 10.0, 20.0])]);
    }
    run("hf:ann/plain@v2/other.onnx", "0").fails_with(&["no other.onnx"]);
    run("hf:ann/private", "0").fails_with(&["HF_TOKEN"]);
    run("hf:ann", "0").fails_with(&["hf:OWNER/REPO"]);
}
