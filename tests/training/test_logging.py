import logging

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from baton.runs.log import to_console


def test_the_table_of_hyper_parameters_opens_with_the_often_swept(trained_run):
    events = EventAccumulator(str(trained_run / "tensorboard")).Reload()
    table = events.PluginTagToContent("hparams")["_hparams_/experiment"]
    columns = HParamsPluginData.FromString(table).experiment.hparam_infos
    first = {column.name for column in columns if column.differs}
    assert len(first) == 5 and "optimizer.lr" in first


def test_what_a_sweeper_reports_reaches_the_console(capsys):
    to_console()
    logging.getLogger("hydra_plugins.a_sweeper").info("Best value: 1.5")
    assert "Best value: 1.5" in capsys.readouterr().err
