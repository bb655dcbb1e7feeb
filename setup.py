"""Ship the top-level settings.ini inside the package. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithSettings(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_file("settings.ini", str(Path(self.build_lib, "add_nbs", "settings.ini")))


setup(cmdclass={"build_py": BuildWithSettings})
