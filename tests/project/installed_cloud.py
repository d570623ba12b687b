"""For .ci/install: `installed_cloud.py with|without BIN` tries a bucket from the environment whose programs are in BIN.

The server runs from this environment, so that the other has nothing but what fmesh asks for.
"""

import os
import subprocess
import sys

import s3

URL = "s3://installed/run"
PROGRAM = f"""
import torch, fmesh
fmesh.Series("{URL}").save(3, {{"w": torch.arange(4)}})
print(fmesh.load("{URL}/step-3")["w"].tolist())
"""

extra, programs = sys.argv[1:]
with s3.server("installed") as port:
    options = {"env": os.environ | s3.environment(port), "capture_output": True, "text": True, "timeout": 120}
    saved = subprocess.run([f"{programs}/python", "-c", PROGRAM], **options)
    listed = subprocess.run([f"{programs}/fmesh", "list", URL], **options)
if extra == "with":
    assert saved.stdout == "[0, 1, 2, 3]\n" and listed.returncode == 0 and "3" in listed.stdout, (saved, listed)
else:
    assert all(each.returncode and "fmesh[cloud]" in each.stderr for each in (saved, listed)), (saved, listed)
print(f"Buckets behave as they should {extra} the extra.")
