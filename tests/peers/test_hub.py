"""`refnet generate` with the real hub client and tokenizers, and a hub that these tests serve."""

import json
import socket
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import refnet
from tests.helpers import python
from tests.models.small import reciting, shard, write_index
from tests.models.small_tokenizers import byte_level
from tests.peers.conftest import peer

COMMIT, TEXT = "c0ffee" * 6 + "abcd", "Tea: 茶 🍵"

pytestmark = pytest.mark.thorough


@pytest.fixture
def folder(tmp_path):
    """A model that recites TEXT."""
    tokenizer = byte_level()
    reciting(tokenizer.encode(TEXT).ids).save_pretrained(tmp_path / "model")
    tokenizer.enable_truncation(1)  # as some published files have it
    tokenizer.save(str(tmp_path / "model" / "tokenizer.json"))
    return tmp_path / "model"


class Hub(BaseHTTPRequestHandler):
    """Serves the server's folder as the model "own/model"."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        path = self.path.partition("?")[0]
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
        if "own/model" not in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": "own/model", "sha": COMMIT}).encode()
        elif (name := path.rpartition("/")[2]) in files:
            self.server.fetched.add(name)
            body, headers["ETag"] = files[name], sha1(files[name]).hexdigest()
        else:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        self.send_response(status)
        for header in (*headers.items(), ("Content-Length", len(body))):
            self.send_header(*header)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fetched = folder, set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def dead_port():
    """A port that is held but does not listen, so that a connection is refused."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def client(tmp_path):
    """Runs Python in a new process, since the hub's client reads its environment once."""
    peer("huggingface_hub")

    def run(port, *arguments, offline="0"):
        env = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "cache")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "no_proxy": "127.0.0.1"}
        env |= {"HF_HUB_OFFLINE": offline, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        return python(*arguments, **env)

    return run


@pytest.fixture
def generate(client):
    def run(name, port, offline="0"):
        return client(port, "-m", "refnet", "generate", name, "Tea:", offline=offline)

    return run


@pytest.fixture
def fill_cache(client, hub):
    def run(call):
        done = client(hub.server_port, "-c", f"import huggingface_hub as hub; {call}")
        assert done.returncode == 0, done.stderr

    return run


def error_of(done):
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


def test_a_broken_tokenizer(folder):
    (folder / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(ValueError, match=r"^tokenizer\.json cannot be read \(.*\)$"):
        _ = refnet.load_pretrained(folder).tokenizer


def test_shards_are_downloaded_and_then_work_with_no_network(folder, hub, dead_port, generate):
    shard(folder)
    needed = {path.name for path in folder.iterdir()}
    (folder / "pytorch_model.bin").write_text("not needed")
    assert generate("own/model", hub.server_port).stdout == TEXT + "\n"
    assert hub.fetched == needed
    done = generate("own/model", dead_port)
    assert (done.stdout, done.stderr) == (TEXT + "\n", "")


@pytest.mark.parametrize(
    ("call", "offline"),
    [
        ("hub.snapshot_download('own/model', allow_patterns={})", "0"),
        ("hub.snapshot_download('own/model', allow_patterns={})", "1"),
        ("[hub.hf_hub_download('own/model', file) for file in {}]", "1"),  # as transformers does
    ],
)
def test_a_cache_that_lacks_only_what_is_not_needed(
    folder, fill_cache, generate, dead_port, call, offline
):
    (folder / "tokenizer_config.json").write_text('{"added_tokens_decoder": {}}')
    needed = [path.name for path in folder.iterdir()]
    for name in ("chat_template.jinja", "special_tokens_map.json", "vocab.json"):
        (folder / name).write_text("{}")
    fill_cache(call.format(needed))
    done = generate("own/model", dead_port, offline)
    assert (done.stdout, done.stderr) == (TEXT + "\n", "")


def test_a_cache_that_lacks_settings_serves_as_a_folder_would_and_names_them(
    folder, hub, fill_cache, client, generate, dead_port, tmp_path
):
    needed = [path.name for path in folder.iterdir()]
    for name in ("generation_config.json", "tokenizer_config.json"):
        (folder / name).write_text("{}")
    fill_cache(f"hub.snapshot_download('own/model', allow_patterns={needed})")
    script = """if True:
        import sys, refnet
        model = refnet.load_pretrained("own/model")
        print(chr(model([[0]]).argmax()))
        print(model.tokenizer.decode(model.generate([[0]], 2)[0, 1:]))
        model.save_pretrained(sys.argv[1])
    """
    done = client(dead_port, "-c", script, tmp_path / "saved")
    assert done.stdout.splitlines() == [TEXT[1], TEXT[1:3]]
    for name in ("generation_config.json", "tokenizer_config.json"):
        assert f"the model's {name} is not in the cache" in done.stderr
    assert "saved without its generation_config.json, tokenizer_config.json" in done.stderr
    assert generate("own/model", hub.server_port).stdout == TEXT + "\n"


def test_a_cache_that_lacks_a_shard_names_it(folder, fill_cache, generate, dead_port):
    last = max(shard(folder).values())
    fill_cache(f"hub.snapshot_download('own/model', ignore_patterns={last!r})")
    assert f"{last} of 'own/model' is not in the cache" in error_of(
        generate("own/model", dead_port, "1")
    )


def test_one_file_of_weights_comes_before_an_index(folder, hub, generate):
    write_index(folder, {"a": "gone.safetensors"})
    assert generate("own/model", hub.server_port).stdout == TEXT + "\n"


@pytest.mark.parametrize("offline", ["0", "1"])
def test_no_network(generate, dead_port, offline):
    assert "is not in the cache, and could not be" in error_of(generate("a/b", dead_port, offline))


@pytest.mark.parametrize(
    ("name", "message"),
    [("a/typo", "nor a model on the hub that you may read"), ("a/b/c", "nor a hub name such as")],
)
def test_a_name_that_the_hub_lacks(generate, hub, name, message):
    assert message in error_of(generate(name, hub.server_port))


def test_a_pickle_is_not_even_downloaded(folder, hub, generate):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "never opens a pytorch_model.bin" in error_of(generate("own/model", hub.server_port))
    assert hub.fetched == {"config.json", "tokenizer.json"}


def test_an_unknown_architecture_is_refused_before_its_weights_come(folder, hub, generate):
    (folder / "config.json").write_text('{"model_type": "bert"}')
    assert "model_type is 'bert'" in error_of(generate("own/model", hub.server_port))
    assert hub.fetched == {"config.json", "tokenizer.json"}
