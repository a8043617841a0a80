"""``VarVotingNMS`` as a hook."""

from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from ..models.variance import VoteSettings, switch_voting_on


@HOOKS.register_module()
class VarVotingNMS(Hook):
    """Switches variance voting on for validation and test.

    The same name is an NMS type in ``test_cfg``, which also works where no hook runs. The hook
    keeps the config's own suppression unless ``options``, those of ``VoteSettings``, change it.
    """

    def __init__(self, **options: Any) -> None:
        VoteSettings.from_test_cfg(dict(nms=dict(options, type='VarVotingNMS')))
        self.options = options

    def before_run(self, runner: Any) -> None:
        # The vote itself runs inside the head: `after_test_iter` would come after the evaluator.
        switch_voting_on(runner.model, **self.options)
