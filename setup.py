"""Adds the one thing that setup.cfg cannot say: a .pth file, in wheels and editable installs."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithStartupFile(build_py):
    def run(self) -> None:
        super().run()
        editable_root = self.get_finalized_command('install').install_lib
        root = Path(editable_root if self.editable_mode else self.build_lib)
        (root / 'mmdet_uncertainty.pth').write_text('import _mmdet_uncertainty_site\n')


setup(cmdclass={'build_py': BuildWithStartupFile})
