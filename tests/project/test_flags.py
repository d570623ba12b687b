"""Every public flag takes True or False alone, since `partial="no"` would otherwise mean yes."""

import inspect

import pytest

import fmesh

from harness import alone, grid


def flags():
    owners = {"": fmesh, "tree.": fmesh.tree, "Series.": fmesh.Series}
    calls = {prefix + name: call for prefix, owner in owners.items() for name, call in vars(owner).items()}
    return [
        (name, flag)
        for name, call in calls.items()
        if inspect.isfunction(call) or call is fmesh.GroupOptions
        for flag, parameter in inspect.signature(call).parameters.items()
        if isinstance(parameter.default, bool)
    ]


def test_a_flag_that_is_no_bool_is_a_type_error(tmp_path):
    def job():
        backend, tree, series = fmesh.Backend("cpu"), {"w": grid(2)}, fmesh.Series(tmp_path / "series")
        fmesh.save(path := tmp_path / "saved", tree)
        calls = {
            "save": lambda **flag: fmesh.save(path, tree, **flag),
            "save_async": lambda **flag: fmesh.save_async(path, tree, **flag).result(),
            "load": lambda **flag: fmesh.load(path, **flag),
            "restore": lambda **flag: fmesh.restore(path, backend, **flag),
            "restore_into": lambda **flag: fmesh.restore_into(path, tree, **flag),
            "reshard": lambda **flag: fmesh.reshard(tree, backend, like=None, **flag),
            "reshard_into": lambda **flag: fmesh.reshard_into(tree, tree, backend, **flag),
            "Series.resume": lambda **flag: series.resume(tree, **flag),
            "Series.save": lambda **flag: series.save(1, tree, **flag),
            "Series.save_async": lambda **flag: series.save_async(1, tree, **flag).result(),
            "batches": lambda **flag: fmesh.batches(4, 2, fmesh.bind(fmesh.make_mesh((1,), ("dp",)), backend), **flag),
            "tree.set": lambda **flag: fmesh.tree.set(tree, ["w"], 1, **flag),
            "GroupOptions": fmesh.GroupOptions,
        }
        for name, flag in flags():
            for value in ("no", 0, None):
                with pytest.raises(TypeError, match=f"{flag} must be True or False"):
                    calls[name](**{flag: value})
        return len(flags())

    assert alone(job) >= 16
