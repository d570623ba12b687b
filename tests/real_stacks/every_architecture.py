"""Every architecture of the installed transformers that can be built tiny, in and out, with transformers as the oracle.

.ci/real-stacks runs all of them. As a script it takes a file for the verdicts, and goes on where that file ends:

    python tests/real_stacks/every_architecture.py verdicts.json [pattern of model types to run again]
"""

import collections
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import fmesh
from fmesh.integrations.transformers import load_pretrained, save_pretrained

from architectures import (
    assert_same_folder,
    assert_same_model,
    class_of,
    model_types,
    on_meta,
    tiny_config,
    write_random,
)
from harness import alone

RIGHT, REFUSED, WRONG, NOT_BUILT = "right", "refused", "wrong", "not built"


def judge(model_type, folder):
    """Float32 files go into a bfloat16 model on the meta device, and out again, so the float32 exceptions count."""
    try:
        if (cls := class_of(model_type)) is None or (config := tiny_config(model_type)) is None:
            return NOT_BUILT, "no class" if cls is None else "no tiny config"
        stored = write_random(cls, config, folder / "stored")
        theirs, report = cls.from_pretrained(stored, dtype=torch.bfloat16, output_loading_info=True)
        theirs.save_pretrained(folder / "theirs")
        config = type(theirs.config).from_pretrained(stored)
        ours, wide = on_meta(cls, config, torch.bfloat16), on_meta(cls, config)
    except Exception as error:
        return NOT_BUILT, f"without fmesh: {type(error).__name__}: {error}"
    stage = "in"
    try:
        load_pretrained(stored, ours)
        assert not report["missing_keys"], f"from_pretrained lacks {report['missing_keys']}"
        assert_same_model(ours, theirs)
        stage = "out"
        save_pretrained(ours, folder / "ours")
        assert_same_folder(folder / "ours", folder / "theirs")
        stage = "out with dtype"
        load_pretrained(stored, wide)
        save_pretrained(wide, folder / "cast", dtype=torch.bfloat16)
        assert_same_folder(folder / "cast", folder / "theirs")
    except AssertionError as error:
        return WRONG, f"{stage}: {error}"
    except fmesh.FmeshError as error:
        return REFUSED, f"{stage}: {error}"
    except Exception as error:
        return REFUSED, f"{stage}: {type(error).__name__}: {error}"
    return RIGHT, ""


def judge_alone(model_type):
    def job():
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)
        transformers.logging.disable_progress_bar()
        verdict, why = judge(model_type, Path(folder))
        return verdict, " ".join(why.split())[:400]

    with tempfile.TemporaryDirectory() as folder:
        return alone(job, limit=600)


def sweep(file, again=None):
    """Returns how many architectures have each verdict. Without `again`, those in the file are not run."""
    # The forks share what this imports, and the table of conversions that it builds.
    get_model_conversion_mapping(on_meta(transformers.LlamaForCausalLM, transformers.LlamaConfig(num_hidden_layers=1)))
    verdicts = json.loads(file.read_text()) if file.exists() else {}
    for model_type in model_types():
        if re.fullmatch(again, model_type) if again else model_type not in verdicts:
            verdicts[model_type] = verdict, why = judge_alone(model_type)
            file.write_text(json.dumps(verdicts, indent=1))
            print(f"{model_type}: {verdict} {why}", flush=True)
    counts = collections.Counter(verdict for verdict, _ in verdicts.values())
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return counts


def test_no_architecture_is_wrong_and_few_are_refused(tmp_path):
    counts = sweep(tmp_path / "verdicts.json")
    assert not counts[WRONG]
    assert counts[RIGHT] >= max(400, 0.95 * (counts[RIGHT] + counts[REFUSED]))
    verdicts = json.loads((tmp_path / "verdicts.json").read_text())
    assert {verdicts[each][0] for each in ("mixtral", "deepseek_v3", "qwen3_moe", "llava", "qwen3_vl_moe")} == {RIGHT}


if __name__ == "__main__":
    sweep(Path(sys.argv[1]), *sys.argv[2:])
