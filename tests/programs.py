"""A user's training program for `command` sweeps. It prints its metrics as verl does."""

import json
import sys

from support import write

TRAINER = """
import argparse, json, os, random, signal, subprocess, sys, time
parser = argparse.ArgumentParser()
defaults = dict(seed=0, gain=0.0, steps=4, planned=0, fail_at=0, nan_at=0, stop_at=0, pause=0.0, out="", hang="")
for name, default in defaults.items():
    parser.add_argument("--" + name, type=type(default), default=default)
flags, others = parser.parse_known_args()
with open("started.jsonl", "a") as file:
    print(json.dumps({"argv": sys.argv[1:], "env": dict(os.environ), "left": os.listdir(flags.out)}), file=file)
open(os.path.join(flags.out, "weights"), "w").close()
flags.planned and print(f"Total training steps: {flags.planned}")
rng = random.Random(f'{flags.seed} {flags.gain}')
for step in range(flags.steps + 1):
    if step == flags.fail_at > 0:
        sys.exit("CUDA out of memory <b>")
    score = float("nan") if step >= flags.nan_at > 0 else 0.2 + (step > 0) * (0.3 + flags.gain)
    score += rng.gauss(0, 0.005)
    print(f"step:{step} - val/acc@1:{score} - actor/entropy:{1 - step / 100} - critic/score/mean:0.5 - timing_s/step:1")
    if step == flags.stop_at > 0:
        break
    time.sleep(flags.pause)
if flags.hang:
    signal.signal(signal.SIGTERM, signal.SIG_IGN if flags.hang == "stubborn" else signal.SIG_DFL)
    daemon = "import os, time; os.setsid(); os.fork() and os._exit(0); "
    daemon += "open('daemon', 'w').write(str(os.getpid())); time.sleep(999)"
    subprocess.run([sys.executable, "-c", daemon])
    open("program", "w").write(str(os.getpid()))
    time.sleep(1 if flags.hang == "briefly" else 999)
"""
ARMS = "arms: {plain: {}, gain: {command.args: ['--gain=0.1']}}"


def command_sweep(folder, entries=ARMS, *, metric="val/acc@1", **command):
    write(folder / "train.py", TRAINER)
    command = {"run": [sys.executable, "-S", "train.py", "--seed={seed}", "--out={out}"]} | command
    return write(folder / "s.yaml", f"metric: {metric}\nbase: {{command: {json.dumps(command)}}}\n{entries}\n")


def starts(folder):
    """What each start of the program saw."""
    path = folder / "started.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
