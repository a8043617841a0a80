"""``VarVotingNMS`` as a hook."""

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..models.box_stage import switch_voting_on
from ..models.suppression import vote_settings


@HOOKS.register_module()
class VarVotingNMS(Hook):
    """Switches variance voting on for validation and test.

    The same name is an NMS type in ``test_cfg``, which also works where no hook runs. The hook
    keeps the config's own suppression unless ``options``, those of ``VoteSettings``, change it.
    """

    def __init__(self, **options: object) -> None:
        vote_settings(dict(nms=options))
        self.options = options

    def before_run(self, runner: Runner) -> None:
        # The vote itself runs inside the head: `after_test_iter` would come after the evaluator.
        switch_voting_on(runner.model, **self.options)
