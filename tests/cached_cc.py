"""A C compiler that builds each library once, for all processes of one run of the tests.

python cached_cc.py FOLDER [the arguments of cc]
"""

import hashlib
import os
import shutil
import subprocess
import sys

folder, *arguments = sys.argv[1:]
output = arguments[arguments.index("-o") + 1]
key = hashlib.sha256()
for word in arguments:
    if word.endswith(".c"):
        with open(word, "rb") as source:
            key.update(source.read())
    elif word != output:
        key.update(word.encode())
cached = os.path.join(folder, key.hexdigest())
if not os.path.exists(cached):
    subprocess.run(["cc", *arguments], check=True)
    os.replace(shutil.copy(output, f"{cached}.{os.getpid()}"), cached)
shutil.copy(cached, output)
