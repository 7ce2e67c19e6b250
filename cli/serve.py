"""gputrim serve"""

import importlib
import logging

from gputrim.cli.collector import collect_less_often
from gputrim.cli.daemon import until_signalled
from gputrim.cli.options import ConfigOption
from gputrim.common.config.root import load_config
from gputrim.common.service.api import build_api
from gputrim.common.service.features.listed import FEATURES
from gputrim.common.service.server import serving
from gputrim.common.service.service import Service


def command(config_file: ConfigOption = None) -> None:
    """Follow the scheduler, store runs, carry out decisions, and serve the API and /metrics."""
    config = load_config(config_file)
    stop = until_signalled()
    collect_less_often()
    site = importlib.import_module(f"gputrim.{config.scheduler}_integration.site")
    service = Service(config, site.scheduler(config), [*FEATURES, *site.FEATURES])
    with serving(build_api(service), config):
        logging.getLogger(__name__).info("serving %s in %s mode", config.cluster, config.mode)
        service.run(stop)
