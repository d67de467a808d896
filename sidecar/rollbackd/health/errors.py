"""The agent's last error: finding it in its output, masking credentials in it, and telling whether it names an outage.

The agent wrote the text, so every pattern here takes linear time: each repetition is bounded, or cannot be entered
again from inside the text that it has matched. There is no I/O.
"""

import json
import re
from dataclasses import dataclass, field

MAX_ERROR = 500
MAX_SCANNED = 32 * 1024
MAX_MESSAGE_LINES = 12
MASK = "***"
CAUSED_BY = "; caused by "

# ---- Masking ----

_SECRET_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|pwd|credentials?|signature|(?:api|access|secret|private)[-_ ]?key)"
)
_VALUE = r"""(?:"[^"\n]*+"?|'[^'\n]*+'?|[^\s&,;"')}\]]++)"""
# Group 1 of each pattern is kept, and the rest of the match is masked.
_CREDENTIALS = [
    re.compile(pattern)
    for pattern in (
        r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)(?:[^-]|-(?!----))*+",
        r"(://)[^\s/]{1,512}(?=@)",
        r"""(?i)(authorization\\?["']?\s{0,4}[:=]\s{0,4}(?:b?\\?["'])?(?:(?:bearer|basic|token|bot) )?)[^\s"',;\\]++""",
        r"""(?i)(cookie["']?: {0,4}["']?)[^\n"']++""",
        r"(?i)(\b(?:bearer|basic) )(?!(?-i:[A-Za-z][a-z]{0,15})(?![\w+/=~-]|\.\w))[\w.~+/=-]{6,}+",
        rf"(?i)((?:{_SECRET_NAME}|key|\bsig|\bauth|\bpass) ?= ?){_VALUE}",
        rf"""(?i)({_SECRET_NAME}\\?["']: {{0,4}}\\?){_VALUE}""",
        rf"(?i)((?:passw(?:or)?d|secret|[-_]token|api[-_]?key|access[-_]key|key provided): {{1,4}}){_VALUE}",
        rf"(?i)(--(?:password|token|secret|api-key) ){_VALUE}",
        r"()\b(?:[sprg]?sk|[pr]k|gh[pousr]|github_pat|glpat|xox[a-z]|xapp|xai|hf|npm)[-_](?=[\w*-]{0,40}[\dA-Z*])[\w*-]{8,}+",
        r"()\b(?:(?:AKIA|ASIA)[A-Z0-9]{12,}+|AIza[\w-]{20,}+|ya29\.[\w.-]++|eyJ[\w-]{8,}+[\w.-]*+)",
        r"(/bot)\d{5,12}:[\w-]++",
        r"(hooks\.slack\.com/services/|/api/webhooks/)[\w/-]++",
    )
]
_LONG_WORD = re.compile(r"[\w+/=-]{32,}", re.ASCII)
_UNBROKEN = re.compile(r"[A-Za-z0-9+]{24,}")
_CASE_CHANGE = re.compile(r"[a-z][A-Z]|[A-Za-z]\d|\d[A-Za-z]")


def mask(text: str) -> str:
    """Replaces whatever looks like a credential with `***`."""
    for pattern in _CREDENTIALS:
        text = pattern.sub(rf"\1{MASK}", text)
    return _LONG_WORD.sub(_mask_if_opaque, text)


def _mask_if_opaque(match: re.Match[str]) -> str:
    """Paths and class names are long too, but they seldom change between digits, capitals and small letters."""
    word = match[0]
    many_capitals = sum(map(str.isupper, word)) * 3 >= len(word) and not word.isupper() and "_" not in word
    if many_capitals or len(_CASE_CHANGE.findall(word)) * 4 >= len(word):
        return MASK
    return _UNBROKEN.sub(lambda part: MASK if sum(map(str.isdigit, part[0])) > 2 else part[0], word)


# ---- Outages ----

_KEY_REFUSED = "a key was refused"
_BALANCE_SPENT = "the balance or quota is spent"
_TIMED_OUT = "a request timed out"
_STATUS_PHRASES = {401: _KEY_REFUSED, 402: _BALANCE_SPENT, 403: "access was refused", 408: _TIMED_OUT}

_REASONS = {
    "400": "bad request|invalid_argument",
    "401": "unauthori[sz]ed|unauthenticated",
    "402": "payment required",
    "403": "forbidden|permission_denied",
    "404": "not[ _]found",
    "408": "request time-?out",
    "413": "(?:payload|content|request entity) too large",
    "422": "unprocessable",
    "429": "too many requests|resource_exhausted",
    r"4\d\d": "client error|status code|error responses",
    r"5\d\d": r"server error|status code|error responses|internal server|internal\.|bad gateway|gateway time-?out"
    r"|service (?:temporarily )?unavailable|unavailable\.|overloaded",
}
# A number is a status only where the words around it say so. Each pattern captures it in its one group.
_STATUS = re.compile(
    "|".join(
        (
            r"""(?:status|status[ _]?code|error[ _]code|response[ _]code|\bhttp(?:/[\d.]{1,3})?|\bhttp ?error"""
            r"""|\bapi ?error|["']code)\\?["']?[ :=(\["']{1,4}([45]\d\d)(?![\w-]|\.\d)""",
            r"(?:responded|answered|returned|replied)(?: with)?(?: an?)? ([45]\d\d)(?=$|[:;,)]|\.(?!\d)| error| from)",
            *(rf"(?<![\w.])({code})[ :,(-]{{1,3}}(?:{reason})" for code, reason in _REASONS.items()),
            r"(?:api|status|response|client|server|request|limit|authentication|denied|found)error: ([45]\d\d)[ ,]",
            r"""error: ([45]\d\d) \{\\?["']""",
            r"\berror ([45]\d\d)(?=$|[:;,)]|\.(?!\d))",
            r"api_core\.exceptions\.\w{1,40}: ([45]\d\d) ",
            r"an error occurred \(([45]\d\d)\)",
            r"<response \[([45]\d\d)\]",
        )
    )
)
_REJECTED_REQUEST = re.compile(r"badrequesterror|context[_ ]length|prompt is too long|\(validationexception\)")

# These errors are about the program or its data. Whatever they quote, such as a key called 'timeout', is no symptom.
_LOCAL_FAULT = re.compile(
    r"\b(?:key|attribute|name|import|modulenotfound|index|syntax|reference|filenotfound|validation"
    r"|jsondecode|unicodedecode|unpickling)error\b|unexpected keyword argument|cannot read propert"
)

# Providers report some of these with a 400 or a 404, so they count whatever the status is.
_ACCOUNT_SYMPTOMS = {
    _BALANCE_SPENT: r"insufficient[_ ](?:quota|balance|credits?)|exceeded your current quota|credit balance is too low"
    r"|billing[_ ](?:hard[_ ]limit|not[_ ]active|error)|out of credits|(?<!disk )quota (?:exceeded|exhausted)"
    r"|servicequotaexceeded|reached your specified (?:workspace )?api usage limit|budget has been exceeded",
    _KEY_REFUSED: r"(?:invalid|incorrect|expired|revoked)[_ ](?:x-)?api[-_ ]?key|authentication_?error"
    r"|api[-_ ]?key[_ ](?:is |has |was )?(?:not valid|invalid|expired|revoked)|expiredtoken|invalidclienttokenid"
    r"|invalidaccesskeyid|signaturedoesnotmatch|unrecognizedclientexception|invalid_grant|invalid bearer token"
    r"|token (?:has |is )?expired|security token included in the request is|password authentication failed"
    r"|unable to locate credentials|code = unauthenticated",
    "the model is unknown": r"model_not_found|(?:unknown|no such|invalid) model\b|model identifier is invalid"
    r"|\b(?:the model|model:?) [`'\"\\]{1,2}[^\s]{1,100} (?:does not exist|(?:was |is )?not found)"
    r"|\bmodel not found|\bmodels/[^\s]{1,100} is not found|not_found_error.{1,30}model: |deploymentnotfound"
    r"|model_decommissioned|is not a valid model",
}
_OTHER_SYMPTOMS = {
    "the disk is full": r"no space left on device|\benospc\b(?!: system limit)|disk is full|disk quota exceeded"
    r"|\bedquot\b|\bsqlite_full\b",
    "a host name could not be resolved": r"name or service not known|failure in name resolution|nodename nor servname"
    r"|no address associated with hostname|\bgaierror|nameresolutionerror|\benotfound\b|\beai_again\b|no such host"
    r"|could not (?:resolve|translate) host|dns resolution failed|server misbehaving|connectordnserror",
    "a connection was refused": r"connection ?refused|\beconnrefused\b|connect call failed|actively refused",
    "the provider answered 429": r"rate_?limit_?error|rate[_ ]limit[_ ](?:exceeded|reached)|\brate[- ]limited\b"
    r"|too ?many ?requests|throttlingexception|\((?:throttling|slowdown|requestlimitexceeded)\)|resource_?exhausted"
    r"|provisionedthroughputexceeded",
    "the provider is unavailable": r"overloaded_?error|(?:model|server) is overloaded|service ?unavailable"
    r"|bad gateway|internalserver(?:error|exception)|internal server error(?!: /)|\((?:internalerror|internalfailure)\)"
    r"|modelnotreadyexception|code = unavailable|statuscode\.unavailable|server had an error (?:while )?processing",
    "access was refused": r"\(accessdenied(?:exception)?\)|permissiondeniederror",
    _TIMED_OUT: r"\btimed out\b|timeout(?:error|exception)\b|(?:read|connect|write|pool)timeout(?::|$)|\betimedout\b"
    r"|(?:read|connect|connection|request|gateway|handshake|i/o|headers) timeout(?! ?=| must| is| of| value)"
    r"|deadline[_ ]?exceeded|timeout (?:of \d{1,9}ms )?exceeded|und_err_[a-z]{1,10}_timeout|aborted due to timeout",
    "a connection failed": r"connection ?(?:reset|aborted)|\be(?:connreset|hostunreach|netunreach)\b|socket hang up"
    r"|network is unreachable|no route to host|server ?disconnected|remote end closed connection|other side closed"
    r"|\b(?:api|endpoint)?connectionerror\b|\bconnecterror\b|\bconnection error\b|all connection attempts failed"
    r"|(?:cannot|could not|failed to|unable to) connect to\b|typeerror: fetch failed|peer closed connection",
}
_ACCOUNT = [(phrase, re.compile(pattern)) for phrase, pattern in _ACCOUNT_SYMPTOMS.items()]
_OTHER = [(phrase, re.compile(pattern)) for phrase, pattern in _OTHER_SYMPTOMS.items()]


def outage_named(error: str) -> str | None:
    """A fixed phrase for the outside cause that the error names, if it names one. It never quotes the error."""
    parts = _shorten(error, MAX_SCANNED).lower().split(CAUSED_BY)
    text = "\n".join(_LOCAL_FAULT.split(part, maxsplit=1)[0] for part in parts)
    if phrase := _first_symptom(_ACCOUNT, text):
        return phrase
    status = _status(text)
    if status and (status == 429 or status >= 500):
        return f"the provider answered {status}"
    if status:
        return _STATUS_PHRASES.get(status)
    return None if _REJECTED_REQUEST.search(text) else _first_symptom(_OTHER, text)


def _first_symptom(symptoms: list[tuple[str, re.Pattern[str]]], text: str) -> str | None:
    return next((phrase for phrase, pattern in symptoms if pattern.search(text)), None)


def _status(text: str) -> int | None:
    match = _STATUS.search(text)
    return int(match[match.lastindex or 0]) if match else None


# ---- Finding the last error ----

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]{0,8}[@-~]|\][^\x07\x1b\n]*+(?:\x07|\x1b\\)?|[ -/]{0,4}[0-~])")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_GROUP_MARGIN = re.compile(r" {2,40}[|+](?: |$|(?=[-+]))")
_PYTHON_FRAME = re.compile(r""" {1,40}File ".{1,1000}", line \d|[│╰]""")
_PYTHON_CHAIN = ("The above exception was the direct cause", "During handling of the above exception")
_NODE_FRAME = re.compile(r"\s{2,40}at \S")
_NODE_DETAIL = re.compile(
    r"\s{1,40}(?:\[?cause\]?: (.+)|((?:code|status|statusCode): (?:'\w{1,40}'|[45]\d\d\b)))",
)
_EXCEPTION = re.compile(r"(?:Uncaught |\[)?[\w.]{0,100}(?:Error|Exception)(?: \[\w{1,60}\])?(?::|$)")
_GO_FRAME = re.compile(r"goroutine \d|created by |\[signal |[^\s(]{1,300}\(.{0,500}\)$")
_LEVEL = re.compile(
    r"\b(TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR|CRITICAL|FATAL)\b|\w(Warning): "
    r"|(?i:(?:^|\[|level=)(debug|info|warn|warning|error|critical|fatal|panic)(?:[:\]]| {2}| (?=\w{1,20}=)))"
)
_ERROR_LEVELS = {"error", "err", "critical", "fatal", "panic"}
_NUMBERED_LEVELS = {10: "trace", 20: "debug", 30: "info", 40: "warn", 50: "error", 60: "fatal"}
_JSON_FIELDS = ("msg", "message", "event", "error", "err", "exception", "exc_info", "cause", "code", "status")
_TIMESTAMP = re.compile(r"\[?(?:\d{4}[-/]\d\d[-/]\d\d|\d\d:\d\d:\d\d)")
_FAILURE_WORD = re.compile(
    r"(?i)(?:error|exception)\b|\b(?:fail(?:ed|ure|s)?|fatal|panic(?:ked)?|cannot|can't|could not|couldn't|unable"
    r"|invalid|corrupt(?:ed|ion)?|malformed|damaged|bad|missing|not found|denied|unexpected|abort(?:ed|ing)?"
    r"|segmentation fault|out of memory|killed)\b"
)
# What runtimes and wrappers print after an error. It says only that there was one.
_EPILOGUE = re.compile(
    r"Node\.js v\d|exit status \d|npm (?:ERR!|error)|make(?:\[\d{1,3}\])?: \*\*\*|error Command failed with exit code"
    r"| ?ELIFECYCLE|error: script \"|Unclosed (?:client session|connector)|During task with name|[\]}]$"
    r"|.{0,80}(?:Application startup failed|Worker failed to boot|Worker \(pid:\d{1,9}\) exited)"
)
_RETRYING = re.compile(r"(?i)\bretry|\bbacking off")


@dataclass
class _Error:
    """One error in the output, with the errors that led to it, oldest first."""

    lines: list[str]
    causes: list[str] = field(default_factory=list)

    @property
    def message(self) -> str:
        return " ".join(self.lines)


def last_error(output: str) -> str | None:
    """The last error in the tail of the agent's output, as one masked line of at most `MAX_ERROR` characters."""
    lines = _plain_lines(output)
    error = _last_logged_error(lines) or _unresolved_warning(lines)
    if not error:
        return None
    message = _one_line(error.message)
    cause = _informative_cause(message, [_one_line(each) for each in error.causes])
    if not cause:
        return _shorten(message, MAX_ERROR) or None
    room = MAX_ERROR - len(CAUSED_BY)
    message = _shorten(message, max(room // 2, room - len(cause)))
    return message + CAUSED_BY + _shorten(cause, room - len(message))


def _plain_lines(output: str) -> list[str]:
    """The lines without colours, and without the margin that Python draws beside a group of exceptions."""
    text = _ESCAPE.sub("", output[-MAX_SCANNED:]).replace("\r\n", "\n").replace("\r", "\n")
    lines = [line.rstrip() for line in _CONTROL.sub("", text).split("\n")]
    return [line[margin.end() :] if (margin := _GROUP_MARGIN.match(line)) else line for line in lines]


def _last_logged_error(lines: list[str]) -> _Error | None:
    last: _Error | None = None
    chained = in_traceback = in_goroutine = at_shutdown = False
    for index, line in enumerate(lines):
        if _PYTHON_FRAME.match(line):
            in_traceback = True
        elif _NODE_FRAME.match(line) and index and not lines[index - 1][:1].isspace():
            last = _node_error(lines, index)
        elif not line or line[0].isspace() or _EPILOGUE.match(line) or "Traceback (most recent call last)" in line[:60]:
            continue
        elif line.startswith(_PYTHON_CHAIN):
            chained = True
        elif line.startswith("Exception ignored"):  # a destructor's, as the interpreter exits
            at_shutdown = True
        elif in_traceback:
            causes = [*last.causes[-MAX_MESSAGE_LINES:], last.message] if last and chained else []
            if not (at_shutdown and last):
                last = _Error(_message_lines(lines, index), causes)
            chained = in_traceback = at_shutdown = False
        elif _GO_FRAME.match(line) and (in_goroutine or line.startswith(("goroutine", "[signal"))):
            in_goroutine = True
        elif not (last and line in last.lines):
            level, message = _log_entry(line)
            if level in _ERROR_LEVELS or (not level and (_FAILURE_WORD.search(message) or outage_named(message))):
                last = _Error([message, *_indented_lines(lines, index + 1)])
    return last


def _message_lines(lines: list[str], first: int) -> list[str]:
    """A Python exception's message runs on until something else evidently begins."""
    message = [lines[first]]
    for line in lines[first + 1 : first + MAX_MESSAGE_LINES]:
        begins_another = any(each.match(line) for each in (_TIMESTAMP, _EXCEPTION, _EPILOGUE, _PYTHON_FRAME))
        if not line or begins_another or _log_entry(line)[0] or line.startswith(("Traceback", "Exception ", "-")):
            break
        message.append(line)
    return message


def _indented_lines(lines: list[str], first: int) -> list[str]:
    found = []
    for line in lines[first : first + MAX_MESSAGE_LINES]:
        if not line[:1].isspace() or _PYTHON_FRAME.match(line) or _NODE_FRAME.match(line):
            break
        found.append(line)
    return found


def _node_error(lines: list[str], first_frame: int) -> _Error:
    """Node prints the message above the frames, and the error's cause and properties below them."""
    above = range(first_frame - 1, max(first_frame - 1 - MAX_MESSAGE_LINES, -1), -1)
    start = first_frame - 1
    for index in above:
        if _EXCEPTION.match(lines[index]):
            start = index
        if _EXCEPTION.match(lines[index]) or _log_entry(lines[index])[0] or _NODE_FRAME.match(lines[index]):
            break
    error = _Error(lines[start:first_frame])
    for index in range(first_frame, len(lines)):
        if not lines[index][:1].isspace():
            break
        if not (detail := _NODE_DETAIL.match(lines[index])):
            continue
        if detail[1] and detail[1] != "undefined":
            error.causes.insert(0, detail[1])
        elif detail[2] and error.causes:
            error.causes[0] += f" ({detail[2]})"
        elif detail[2]:
            error.lines.append(f"({detail[2]})")
    return error


def _log_entry(line: str) -> tuple[str | None, str]:
    """The line's level, if it states one, and its message."""
    if line.startswith("{"):
        try:
            entry = json.loads(line)
            level = entry.get("level") or entry.get("levelname") or entry.get("severity")
            return str(_NUMBERED_LEVELS.get(level, level)).lower() if level else None, _json_message(entry) or line
        except (ValueError, TypeError, RecursionError):
            pass
    match = _LEVEL.search(line[:80])
    return match[match.lastindex or 0].lower() if match else None, line


def _json_message(entry: dict[str, object]) -> str:
    parts = []
    for name in _JSON_FIELDS:
        value = entry.get(name)
        if isinstance(value, dict):
            parts.append(_json_message(value))
        elif isinstance(value, str) and "Traceback (most recent call last)" in value:
            parts.append(last_error(value) or "")
        elif isinstance(value, str | int):
            parts.append(f"{name} {value}" if name in ("code", "status", "error") else str(value))
    return ": ".join(filter(None, parts))


def _unresolved_warning(lines: list[str]) -> _Error | None:
    """An agent that hangs while it retries has written no error, but its last lines may still name the outage."""
    for line in reversed(lines):
        message = _log_entry(line)[1]
        if outage_named(message):
            return _Error([message])
        if line and not _RETRYING.search(line):
            break
    return None


def _informative_cause(message: str, causes: list[str]) -> str | None:
    """The first cause that names an outage, or else the root cause. None if the message says enough by itself."""
    if not causes or _status(message.lower()):
        return None
    cause = next((each for each in causes if outage_named(each)), causes[0])
    said_already = outage_named(message) and outage_named(f"{message}{CAUSED_BY}{cause}") == outage_named(message)
    return None if said_already or cause in message else cause


def _one_line(text: str) -> str:
    return " ".join(mask(_CONTROL.sub(" ", _ESCAPE.sub("", text))).split()).removesuffix(" {")


def _shorten(text: str, limit: int) -> str:
    """Drops the middle, since clients put the reason either first or last."""
    if len(text) <= limit:
        return text
    tail = limit * 2 // 5
    return f"{text[: limit - tail - 3]}...{text[-tail:]}"
