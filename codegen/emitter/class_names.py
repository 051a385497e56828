"""Names for the subclasses of one parent, from the role and the position of their modules."""

import re
from collections.abc import Mapping, Sequence

from codegen.emitter.namespace import camel
from codegen.plan import paths
from codegen.plan.contracts import Contract, Site


def wishes(base: str, contract: Contract, sites: Mapping[str, Site]) -> list[str]:
    """Names from the best to the last resort. `sites` are all the plan's, in their natural order."""
    stem = "Parallel" + camel(base.rpartition(".")[2])
    alike = [site for site in sites.values() if site.contract.class_name == contract.class_name]
    own = [site.path for site in alike if site.contract == contract]
    others = {paths.family(site.path) for site in alike if site.contract != contract}
    family = paths.family(own[0])
    role = _role(family, others - set(map(paths.family, own))) if others - {family} else ""
    name = stem if stem.lower().endswith(role.lower().removesuffix("s")) else stem + role  # not `MLPMlp`
    if family in others:
        name += _position(own, [site.path for site in alike if paths.family(site.path) == family])
    return [name, name + camel(contract.form), f"{name}From{camel('.'.join(re.findall(r'[0-9]+', own[0])))}"]


def _role(family: str, others: set[str]) -> str:
    """The module's own name, or where others share that, the outer name that tells it apart."""
    words = [word for word in family.split(".") if word != "*"] or ["root"]
    namesakes = [other.split(".") for other in others if other.replace(".*", "").rpartition(".")[2] == words[-1]]
    if not namesakes:
        return camel(words[-1])
    # `layers` in `encoder.layers.*` names the list, and adds nothing to the class's name.
    own = [] if family.endswith("*") else words[-1:]
    telling = [word for word in words if not all(word in other for other in namesakes)]
    return camel(".".join([*telling[:1], *own]))


def _position(own: Sequence[str], family: Sequence[str]) -> str:
    first, last = family[0] in own, family[-1] in own
    ending = "Last" if len(set(own) & set(family)) == 1 else "Rest"
    return {(True, False): "First", (False, True): ending, (False, False): "Middle"}.get((first, last), "")
