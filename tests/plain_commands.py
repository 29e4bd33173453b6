"""Hydra reads and merges the same files for every command. The tests do so once."""

import pickle

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra

_load, _merge = ConfigRepository.load_config, ConfigLoaderImpl._compose_config_from_defaults_list
_pickled = {}


def remember_configs(patch):
    """Only for a command that names no file of its own, and no key of Hydra's."""
    # Hydra composes each config once more, only to see whether a file of it asks for a sweep.
    patch.setattr(Hydra, "get_mode", lambda *_, **__: None)
    patch.setattr(ConfigRepository, "load_config", _loaded)
    patch.setattr(ConfigLoaderImpl, "_compose_config_from_defaults_list", _merged)


def _loaded(repository, config_path):
    return _copy_of(config_path, lambda: _load(repository, config_path))


def _merged(loader, defaults, repo):
    files = tuple((x.config_path, x.package) for x in defaults)
    return _copy_of(files, lambda: _merge(loader, defaults, repo))


def _copy_of(key, make):
    """OmegaConf unpickles a config many times faster than it copies one."""
    if key not in _pickled:
        _pickled[key] = pickle.dumps(make())
    return pickle.loads(_pickled[key])
