from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from reshard.checkpoint.format import headers
from reshard.checkpoint.write import output
from reshard.checkpoint.write.new_files import NewFile
from tests.checkpoint.buckets import mount
from tests.checkpoint.samples import (
    assert_files_hold,
    assert_holds,
    model,
    names_in,
    rules,
    saved,
    tp,
)
from tests.cluster import run_workers
from tests.support import attr, counting, mesh_of


def save_and_load_together(folder):
    folder, host = Path(folder), jax.process_index()
    tree = rs.load(folder / "start", rules(4))
    rs.save(tree, folder / "whole", max_file_bytes=100)
    rs.save(tree, folder / "ranks", per_rank=True)

    # Each host opens the files of its own ranks only.
    seen, view = set(), headers.HeaderEntry.view
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            headers.HeaderEntry, "view", lambda e, box: seen.add(e.path.stem) or view(e, box)
        )
        back = rs.load(folder / "ranks", like={"qkv": tree["qkv"], "rows": tree["rows"]})
    assert seen == [{"rank-00000", "rank-00001"}, {"rank-00002"}][host]
    assert back["rows"].numpy().tobytes() == model()["rows"].tobytes()

    mixed = {
        "elsewhere": rs.DistTensor(counting(5), attr(mesh_of(2, first=2), "S0")),
        "terms": rs.DistTensor(counting(3), attr(tp(4), "P")),
        "native": rs.DistTensor(counting(8), attr(tp(4), "S0")).to_jax(),
        "count": jnp.int32(3),
    }
    rs.save(mixed, folder / "mixed.safetensors")
    rs.save(mixed, folder / "mixed", per_rank=True)
    assert rs.load(folder / "mixed", like=mixed)["native"].sharding == mixed["native"].sharding

    # Whatever stops one host stops all, and they can go on afterwards.
    with pytest.raises(FileExistsError, match="overwrite=True"):
        rs.save(tree, folder / "whole")
    with pytest.raises(ValueError, match="host 0 has 'x0', and host 1 has 'x1'"):
        rs.save({f"x{host}": tree["qkv"]}, folder / "never")
    with pytest.raises(FileNotFoundError, match="folder that all hosts share"):
        rs.save(tree, folder / f"local{host}", per_rank=True)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    other = rs.reshard(model(1), rules(4))
    for failing, name in enumerate(["whole", "ranks"]):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space left"):
            if host == failing:
                patch.setattr(NewFile, "append", full_disk)
            rs.save(other, folder / name, per_rank=name == "ranks", overwrite=True)
    rs.save(other, folder / "start", per_rank=True, overwrite=True)

    # Host 0 has two ranks and so two rounds, and host 1 has one.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(output, "MAX_OPEN_FILES", 1)
        uploads = mount(patch, folder / "bucket", can_rename=False)
        rs.save(rs.reshard(tree, rules(3)), folder / "bucket", per_rank=True)
    written = [path.stem for path in uploads if path.suffix == ".safetensors"]
    assert written == [["rank-00000", "rank-00001"], ["rank-00002"]][host]


@pytest.mark.slow
def test_several_processes_share_a_folder(tmp_path):
    saved(tmp_path / "start")
    run_workers(save_and_load_together, 2, devices_each=2, arguments=[str(tmp_path)])
    assert_holds(rs.load(tmp_path / "bucket", rules(2)), model())
    assert names_in(tmp_path) == ["bucket", "mixed", "mixed.safetensors", "ranks", "start", "whole"]
    assert_files_hold((tmp_path / "whole").glob("*.safetensors"), model())
    assert_holds(rs.load(tmp_path / "ranks", rules(3)), model())
    assert_holds(rs.load(tmp_path / "start", rules(3)), model(1))
    mixed = {"elsewhere": counting(5), "terms": counting(3), "native": counting(8)}
    mixed["count"] = np.array(3, np.int32)
    assert_files_hold([tmp_path / "mixed.safetensors"], mixed)
    assert_holds(rs.load(tmp_path / "mixed", attr(tp(2), "R")), mixed)
