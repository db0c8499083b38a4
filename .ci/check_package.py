"""Install a built wheel, then the committed tree by its git URL, and run the README's example.

It works in a temporary folder with an environment of its own, and with no extras.
"""

import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[0]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*command: object) -> None:
            subprocess.run([str(word) for word in command], cwd=folder, check=True)

        run(sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT)
        venv.create(folder / "env", with_pip=True)
        python = folder / "env" / "bin" / "python"
        for source in (next(folder.glob("*.whl")), f"git+{ROOT.as_uri()}"):
            run(python, "-m", "pip", "install", "--quiet", source)
            if not list(folder.glob("env/lib/*/site-packages/numpyro_ibp/py.typed")):
                sys.exit(f"{source} does not install py.typed")
            run(python, "-I", "-c", example)
            run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "numpyro-ibp")
            print(f"The README's example runs from {source}")


if __name__ == "__main__":
    main()
