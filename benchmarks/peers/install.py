"""Installs the peers from the package index, into environments of their own: python -m benchmarks.peers.install"""

import argparse
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / ".venv-peers"
PEERS = {"numpyro": "jax", "flax": "jax", "equinox": "jax", "pyro": "torch", "storchastic": "torch", "trl": "trl"}


def requirements(environment: str) -> list[str]:
    if environment == "trl":
        return ["torch==2.16.0", "trl==1.20.0", "peft==0.22.0", "transformers==5.27.1"]
    if environment == "torch":
        return ["torch==2.16.0", "numpy", "pyro-ppl==1.9.2", "storchastic==0.3.7"]
    # The same compiler and optimiser as ours, so that only the libraries differ.
    shared = [f"{name}=={version(name)}" for name in ("jax", "jaxlib", "optax")]
    return [*shared, "numpyro==0.23.0", "funsor==0.4.8", "flax>=0.12.8,<0.13", "equinox==0.13.8"]


def get_python_path(peer: str) -> Path | None:
    """The Python that has `peer`, one of `PEERS`, or None if its environment is missing or out of date."""
    environment = PEERS[peer]
    python, receipt = _python(environment), _receipt(environment)
    ready = python.exists() and receipt.exists() and receipt.read_text().split() == requirements(environment)
    return python if ready else None


def install(environment: str) -> None:
    receipt = _receipt(environment)
    subprocess.run([sys.executable, "-m", "venv", "--clear", FOLDER / environment], check=True)
    subprocess.run([_python(environment), "-m", "pip", "install", "--quiet", *requirements(environment)], check=True)
    # Written last, so that an interrupted installation counts as none.
    receipt.write_text("\n".join(requirements(environment)) + "\n")


def _python(environment: str) -> Path:
    return FOLDER / environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def _receipt(environment: str) -> Path:
    return FOLDER / environment / "installed.txt"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for environment in dict.fromkeys(PEERS.values()):
        peers = [peer for peer, own in PEERS.items() if own == environment]
        names = ", ".join(peers)
        try:
            if get_python_path(peers[0]) is None:
                print(f"{names}: installing into {FOLDER / environment}", flush=True)
                install(environment)
        except (subprocess.CalledProcessError, OSError) as error:
            print(f"{names}: not installed, so the benchmarks will skip them. {error}", flush=True)
        else:
            print(f"{names}: ready", flush=True)


if __name__ == "__main__":
    main()
