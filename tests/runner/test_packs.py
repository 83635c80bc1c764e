"""Packed weights on disk: whatever happens to a file costs time, and never an answer."""

import contextlib
import errno
import fcntl
import mmap
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.models.cases import CASES
from tests.models.conftest import save_random_model
from tests.support.gguf_model import write_tiny_llama
from tests.support.refusal import refused
from tests.support.tiny_head import HEAD_CONFIG, random_tensors
from tests.support.tiny_model import write_llama
from tests.support.tiny_seer import photo
from tokenmill import LLM, EngineArgs, SamplingParams
from tokenmill.loading import load_model
from tokenmill.loading.budget import WORKING_BYTES, memory_budget
from tokenmill.runner import host
from tokenmill.runner.build import WeightStore
from tokenmill.runner.packs import huge_pages, naming, pack, writer
from tokenmill.runner.packs.folder import PackFolder

TOKENS = random.Random(0).choices(range(3, 200), k=20)
FILE_BYTES = 2 << 20  # Of a tiny model's pack.


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        case: save_random_model(tmp_path_factory.mktemp("model"), CASES[case], "bfloat16").folder
        for case in ("llama2", "mixtral", "qwen3.5")
    }


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """For tiny models too, with no wait, and even if the temporary folder is in memory."""
    monkeypatch.setattr(pack, "LEAST_SOURCE_BYTES", 0)
    monkeypatch.setattr(pack, "_MOST_GROWTH", 100)
    monkeypatch.setattr(writer, "_FIRST_TOKENS_SECONDS", 0)
    monkeypatch.setattr(host, "filesystem_of", lambda *_: "ext4")
    monkeypatch.setattr(host, "suits_mapping", lambda _: True)
    monkeypatch.setattr(huge_pages, "huge_share", lambda *_: 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(total=2**40, free=2**39))
    return PackFolder(tmp_path / "cache")


@pytest.fixture
def source(folders, tmp_path):
    return shutil.copytree(folders["llama2"], tmp_path / "model")


@pytest.fixture
def load(folder, source):
    def load(model=source, **options):
        usual = {"pack_dir": folder.path.parent, "pack_dir_bytes": "1G", "quantization": "int4"}
        options = usual | {"skip_tokenizer_init": True, "threads": 1} | options
        return contextlib.closing(load_model(EngineArgs(model, max_model_len=64, **options)))

    return load


@pytest.fixture
def run(load):
    """Loads and unloads. Gives what the model computes, and whether it packed any weights."""

    def run(*model, **options):
        add, passes = WeightStore._add_matrices, []

        def spy(store, is_packed):
            passes.append(is_packed)
            add(store, is_packed)

        with mock.patch.object(WeightStore, "_add_matrices", spy), load(*model, **options) as it:
            return bits(it), not all(passes)

    return run


def bits(model):
    return model.info.fingerprint, model.runner.logits(TOKENS).tobytes()


def only_file(folder):
    (path,) = folder.path.iterdir()
    return path


def test_a_drafting_head_is_packed_with_its_model(load, run, tmp_path):
    config = HEAD_CONFIG | {"vocab_size": 211}
    model = write_llama(tmp_path / "headed", config, random_tensors(config))
    (first, did_pack), (second, did_again) = run(model), run(model)
    assert did_pack and not did_again
    assert first == second == run(model, speculation=False)[0]
    with load(model) as mapped, load(model, pack_dir_bytes=0) as fresh:
        assert mapped.runner.pack and not fresh.runner.pack
        assert mapped.runner.head == fresh.runner.head is not None


def weights_in(source):
    """The largest shard, which ends with a matrix."""
    return max(source.glob("*.safetensors"), key=lambda path: path.stat().st_size)


def flip(path, offset, mask=1):
    offset %= path.stat().st_size
    path.chmod(0o600)
    with path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ mask]), offset)


@pytest.mark.parametrize("is_mapped", [True, False])
@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("llama2", {"quantization": None}),
        ("llama2", {"quantization": "int8", "threads": 2}),
        ("mixtral", {}),
        ("qwen3.5", {}),
    ],
)
def test_a_second_load_packs_nothing_and_has_the_same_bits(
    run, load, folders, monkeypatch, case, options, is_mapped
):
    monkeypatch.setattr(host, "suits_mapping", lambda _: is_mapped)
    expected, _ = run(folders[case], pack_dir_bytes=0, **options)
    assert run(folders[case], **options) == (expected, True)
    assert run(folders[case], **options) == (expected, False)
    with load(folders[case], **options) as model:
        assert model.runner.pack.image.is_mapped() == is_mapped


def test_a_file_on_small_pages_is_copied_and_not_shared(run, load, monkeypatch):
    monkeypatch.setattr(huge_pages, "huge_share", lambda *_: 0.5)
    with load() as first:
        first.runner.pack.writer.wait()
        with load() as second:
            assert second.runner.pack.writer is None and bits(first) == bits(second)
            assert not first.runner.pack.image.is_mapped()
            assert not second.runner.pack.image.is_mapped()


def test_a_mappings_share_of_huge_pages_counts_only_where_other_memory_has_them(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    sizes = {"7f00": 4, "7f000": 1, "7f0000": 0}
    lines = (f"{at}-8f0000 r--s\nRss: 4 kB\nFilePmdMapped:  {kb} kB\n" for at, kb in sizes.items())
    (tmp_path / "proc/self/smaps").write_text("".join(lines))
    setting = tmp_path / "sys/kernel/mm/transparent_hugepage/enabled"
    setting.parent.mkdir(parents=True)
    for text, shares in ("[madvise] never", [1, 0.25, 0]), ("madvise [never]", [1, 1, 1]):
        setting.write_text(text)
        assert [huge_pages.huge_share(int(at, 16), 4096, tmp_path) for at in sizes] == shares


def test_a_draft_model_and_a_tower_have_packs_too(load, folder, source, seer_folder):
    def see():
        with load(seer_folder, skip_tokenizer_init=False, mm_processor_cache_gb=0) as model:
            llm = LLM.from_engine_args(EngineArgs(seer_folder, threads=1), model)
            prompt = {"prompt": "<image>", "multi_modal_data": {"image": photo()}}
            params = SamplingParams(max_tokens=2, logprobs=1, temperature=0)
            return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].cumulative_logprob

    assert see() == see() and len(folder.files()) == 2
    with load(seer_folder, speculative_config={"model": str(seer_folder)}):
        pass
    assert len(folder.files()) == 3


def test_writers_at_once_leave_one_file_and_come_to_share_it(load, folder, run):
    expected, _ = run(pack_dir_bytes=0)
    with contextlib.ExitStack() as held:
        with folder.sole_writer():
            models = [held.enter_context(load()) for _ in range(3)]
            assert [bits(model) for model in models] == [expected] * 3 and not folder.files()
        for model in models:
            model.runner.pack.writer.wait()
            assert bits(model) == expected
        assert Path("/proc/self/maps").read_text().count(str(only_file(folder))) == 3
    assert str(folder.path) not in Path("/proc/self/maps").read_text()


def test_a_damaged_file_of_another_writer_is_not_shared(load, folder, run):
    expected, _ = run()
    path = only_file(folder)
    flip(path, 5000)
    aside = path.rename(path.parent.parent / "aside")
    with contextlib.ExitStack() as held:
        with folder.sole_writer():
            model = held.enter_context(load())
            aside.rename(path)
        model.runner.pack.writer.wait()
        assert not model.runner.pack.image.is_mapped() and bits(model) == expected


@pytest.mark.parametrize("is_mapped", [True, False])
def test_a_damaged_file_is_packed_again(run, load, folder, monkeypatch, is_mapped):
    monkeypatch.setattr(host, "suits_mapping", lambda _: is_mapped)
    with load() as model:
        expected, (first, second, *_, last) = bits(model), model.runner.pack.offsets.values()
    path, rng = only_file(folder), random.Random(0)
    good = path.read_bytes()
    # The header, a digest, both ends of a matrix and its input scales, and anywhere.
    for offset in [0, 4, 8, 20, first - 70, first, second - 1, *rng.sample(range(last), 8)]:
        flip(path, offset, 1 << rng.randrange(8))
        assert run() == (expected, True) and path.read_bytes() == good
    for content in b"", good[:-1], good[:4096], good + b"x", bytes(len(good)):
        path.unlink()
        path.write_bytes(content)
        assert run() == (expected, True) and path.read_bytes() == good
    path.unlink()
    os.mkfifo(path)
    assert run() == (expected, True) and run() == (expected, False)


def test_another_models_file_under_this_name_is_not_used(run, folder, source, tmp_path):
    expected, _ = run()
    path = only_file(folder)
    other = shutil.copytree(source, tmp_path / "other")
    flip(weights_in(other), -2)
    run(other)
    folder.files_from([other])[0].path.rename(path)
    assert run() == (expected, True)


@pytest.mark.parametrize(
    ("name", "value"), [("__version__", "9.9"), ("_BUILD", (1, 1)), ("FORMAT_VERSION", 99)]
)
def test_another_release_has_files_of_its_own(run, folder, monkeypatch, name, value):
    expected, _ = run()
    monkeypatch.setattr(naming, name, value)
    assert run() == (expected, True) and len(folder.files()) == 2


def test_each_format_and_target_has_its_file_and_each_name_of_a_model_finds_it(
    run, source, tmp_path, monkeypatch
):
    run()
    (tmp_path / "link").symlink_to(source)
    assert not run(tmp_path / "link")[1] and run(quantization="int8")[1]
    monkeypatch.setattr(naming, "choose_target", lambda: "another")
    assert run()[1]


def test_a_source_that_was_rewritten_in_place_is_read_again(run, folder, source):
    before, _ = run()
    weights = weights_in(source)
    status = weights.stat()
    flip(weights, -1, 0x80)
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    expected, _ = run(pack_dir_bytes=0)
    assert expected != before and run() == (expected, True) and len(folder.files()) == 1


def test_a_source_that_is_mapped_for_writing_gets_no_pack(run, folder, source):
    """Only the first write to a page would change the file's times."""
    with weights_in(source).open("r+b") as file:
        weights = mmap.mmap(file.fileno(), 0)
    with weights:
        weights[-1] ^= 0x80
        before, _ = run()
        weights[-1] ^= 0x80
        assert run()[0] == run(pack_dir_bytes=0)[0] != before and not folder.files()


def test_a_source_that_changes_during_packing_leaves_no_pack(run, folder, source, monkeypatch):
    monkeypatch.setattr(pack.Pack, "settle", lambda _: flip(weights_in(source), -2))
    with refused("changed while"):
        run()
    assert not folder.files()


@pytest.mark.parametrize("harm", ["delete", "replace", "truncate", "overwrite"])
def test_harm_to_a_mapped_file_changes_no_answer(run, load, folder, harm):
    expected, _ = run()
    path = only_file(folder)
    path.chmod(0o600)
    command = {
        "delete": ["rm", path],
        "replace": ["install", "/dev/null", path],
        "truncate": ["cp", "/dev/null", path],
        "overwrite": ["dd", "if=/dev/urandom", f"of={path}", "bs=1M", "count=2", "conv=notrunc"],
    }[harm]
    with load() as idle, load() as busy:
        assert idle.runner.pack.image.is_mapped() and busy.runner.pack.image.is_mapped()
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                assert bits(busy) == expected
        assert process.returncode == 0 and bits(idle) == bits(busy) == expected
        assert idle.runner.pack.image.is_mapped() == (harm in ("delete", "replace"))
    assert run() == (expected, True)


def test_a_model_that_lost_its_lease_gives_no_answer(run, load, folder):
    """The system ends the lease of a process that was stopped while a writer waited."""
    run()
    with load() as model:
        links = (link for link in Path("/proc/self/fd").iterdir() if link.exists())
        (held,) = (link for link in links if link.resolve() == only_file(folder))
        fcntl.fcntl(int(held.name), fcntl.F_SETLEASE, fcntl.F_UNLCK)
        with pytest.raises(RuntimeError, match="load the model again"):
            bits(model)


def test_a_file_that_is_open_for_writing_is_copied(run, load, folder):
    expected, _ = run()
    only_file(folder).chmod(0o600)
    with only_file(folder).open("r+b") as file, load() as model:
        file.truncate(0)
        assert model.runner.pack.writer is None and bits(model) == expected


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_script_leaves_a_whole_pack_or_none(run, folder, source, is_killed):
    script = f"""
import os, shutil, types
from tokenmill import EngineArgs
from tokenmill.loading import load_model
from tokenmill.runner import host
from tokenmill.runner.packs import pack, writer
pack.LEAST_SOURCE_BYTES, writer._FIRST_TOKENS_SECONDS = 0, 1000
host.filesystem_of = lambda *_: "ext4"
shutil.disk_usage = lambda _: types.SimpleNamespace(total=2**40, free=2**39)
if {is_killed}:
    os.fsync = lambda _: os.kill(os.getpid(), 9)
args = EngineArgs({str(source)!r}, quantization="int4", skip_tokenizer_init=True, threads=1)
model = load_model(args)
"""
    variables = {"TOKENMILL_PACK_DIR": str(folder.path.parent), "TOKENMILL_PACK_DIR_BYTES": "1G"}
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | variables, timeout=120)
    assert done.returncode == (-signal.SIGKILL if is_killed else 0)
    assert only_file(folder).suffix == (".part" if is_killed else ".pack")
    assert run() == (run(pack_dir_bytes=0)[0], is_killed) and only_file(folder).suffix == ".pack"


def test_the_file_used_longest_ago_leaves_first_unless_it_is_in_use(run, load, folder):
    limit = {"pack_dir_bytes": 2 * FILE_BYTES}
    forms = [{"quantization": each} | limit for each in ("int4", "int8", None)]
    assert [run(**forms[index])[1] for index in (0, 1, 0, 2, 0, 1)] == [1, 1, 0, 1, 0, 1]
    with load(**forms[0]):
        assert [run(**forms[index])[1] for index in (1, 2, 0, 1)] == [0, 1, 0, 1]
        with load(**forms[1]):
            before = folder.files()
            assert run(**forms[2])[1] and folder.files() == before and len(before) == 2


def test_nothing_is_written_where_it_does_not_pay(run, folder, monkeypatch):
    expected, _ = run(pack_dir_bytes=0)
    assert run(pack_dir_bytes=FILE_BYTES - 1) == (expected, True)
    for obstacle in [
        (pack, "LEAST_SOURCE_BYTES", 128 << 20),
        (pack, "_MOST_GROWTH", 0.1),
        (host, "filesystem_of", lambda path: "tmpfs" if path == folder.path else "ext4"),
        (shutil, "disk_usage", lambda _: mock.Mock(total=10 << 30, free=1 << 30)),
        (os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))),
        (Path, "mkdir", mock.Mock(side_effect=OSError(errno.EROFS, "Read-only file system"))),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(*obstacle)
            assert run() == (expected, True)
        assert not any(folder.path.glob("*"))


def test_an_unload_does_not_wait_for_a_slow_disk(run, folder, monkeypatch):
    monkeypatch.setattr(writer, "_FIRST_TOKENS_SECONDS", 1000)
    monkeypatch.setattr(writer, "_CHUNK_BYTES", 4096)
    monkeypatch.setattr(
        os, "fsync", sync := mock.Mock(side_effect=lambda _: writer.time.sleep(0.1))
    )
    run()
    assert sync.call_count == 1 and not any(folder.path.iterdir())


def test_packs_are_private_and_another_users_are_not_trusted(run, folder, monkeypatch):
    folder.path.mkdir(parents=True)
    folder.path.chmod(0o777)
    expected, _ = run()
    assert stat.S_IMODE(folder.path.stat().st_mode) == 0o700
    assert stat.S_IMODE(only_file(folder).stat().st_mode) == 0o400
    before = folder.files()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert run() == (expected, True) and folder.files() == before


def test_a_models_packs_are_found_and_deleted(run, folder, folders, source):
    for options in {}, {"quantization": "int8"}:
        run(**options)
    run(folders["mixtral"])
    (folder.path / "notes.txt").touch()
    found = folder.files_from([source])
    assert found == folder.files_from([weights_in(source)]) and len(found) == 2
    assert folder.files_from([Path(str(source)[:-1])]) == []
    folder.delete(found)
    assert len(list(folder.path.iterdir())) == 2 and not run(folders["mixtral"])[1]


def test_mapped_weights_count_as_used_once_and_not_against_a_model_that_shares_them(
    run, load, folder, monkeypatch
):
    run()
    free = WORKING_BYTES + FILE_BYTES
    monkeypatch.setattr(host, "available_memory", lambda: free)
    monkeypatch.setattr(host, "machine_memory", lambda: free)
    assert memory_budget().available == free
    with load(gpu_memory_utilization=1), load(gpu_memory_utilization=1):
        assert memory_budget().available == free - FILE_BYTES
        with refused("memory"):
            run(quantization="int8", gpu_memory_utilization=1)
    with open(folder.open(only_file(folder).name)):  # As another process holds it.
        assert memory_budget().available == free - FILE_BYTES
    assert memory_budget().available == free


def test_a_paths_file_system_is_that_of_the_nearest_and_latest_mount(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    mounts = [("/", "ext4"), (r"/no/a\040b", "xfs"), (r"/no/a\040b", "tmpfs"), ("/no/net", "nfs4")]
    lines = (f"1 1 8:1 / {point} rw shared:1 - {kind} disk rw\n" for point, kind in mounts)
    (tmp_path / "proc/self/mountinfo").write_text("".join(lines))
    paths = [Path("/no/a b/c"), Path("/no/net"), Path("/no/network")]
    assert [host.filesystem_of(path, tmp_path) for path in paths] == ["tmpfs", "nfs4", "ext4"]
    assert [host.suits_mapping(path, tmp_path) for path in paths] == [False, False, True]
    (tmp_path / "sys/devices/system/node").mkdir(parents=True)
    (tmp_path / "sys/devices/system/node/has_cpu").write_text("0-1\n")
    assert not host.suits_mapping(paths[2], tmp_path)


def test_a_q8_0_file_and_each_conversion_have_their_own_pack_and_fingerprint(run, tmp_path):
    file, forms = str(write_tiny_llama(tmp_path / "tiny.gguf", ["Q8_0"])), (None, "int8", "int4")
    first = [run(file, quantization=form) for form in forms]
    assert all(has_packed for _, has_packed in first)
    assert len({fingerprint for (fingerprint, _), _ in first}) == len(forms)
    assert [run(file, quantization=form) for form in forms] == [(it, False) for it, _ in first]
