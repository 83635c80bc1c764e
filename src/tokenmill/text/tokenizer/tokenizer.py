"""Text to token ids and back, with transformers' results."""

import functools
import hashlib
import json
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, overload

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from tokenmill.exceptions import ModelLoadError, UnsupportedError, VLLMValidationError
from tokenmill.text.json_data import measure, plain_data
from tokenmill.text.tokenizer.chat_text import BREAK, ChatText, breakable, folds_into
from tokenmill.text.tokenizer.files import TokenizerFiles, is_jinja, read_chat_templates, unwrapped
from tokenmill.text.tokenizer.frames import Frame
from tokenmill.text.tokenizer.infill_tokens import InfillTokens, find_tokens
from tokenmill.text.tokenizer.pieces import Pieces, TokenNaming
from tokenmill.text.tokenizer.quoting import Quoting, control_tokens
from tokenmill.text.tokenizer.windows import (
    WINDOW_CHARACTERS,
    encode_in_windows,
    offsets_in_windows,
)
from tokenmill.utils.cancellation import check_cancelled
from tokenmill.utils.unicode import require_unicode

_TOKEN_OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_TENSOR_OPTIONS = ("padding", "truncation", "max_length", "return_tensors")
_WORD_PIECE_FAMILIES = ("Bert", "DistilBert", "MPNet")
_MAX_TOKEN_ID = 2**32 - 1
_MAX_QUOTINGS = 16  # Requests may bring their own templates.


class Encoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, by key or as attributes."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]

    @property
    def attention_mask(self) -> Any:
        return self["attention_mask"]


class Tokenizer:
    """What `get_tokenizer()` returns. Safe to share between threads."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: Mapping[str, str],
        chat_templates: Mapping[str, str],
        *,
        other_special_tokens: Sequence[str] = (),
        model_max_length: int | None = None,
        clock: Callable[[], datetime] = datetime.now,
    ) -> None:
        """Takes over `backend`. `special_tokens` maps a role such as "eos_token" to its token.

        `chat_templates` holds Jinja text by name; the usual single one is "default".
        """
        # Texts are encoded one at a time, so the library's pool of a thread per core would only
        # compete with the kernels, and warn after a fork. It has no other switch.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self._backend = backend
        self.clock = clock  # For templates that print the date.
        self.chat_templates = dict(chat_templates)
        # As llama.cpp reads a GGUF file: a chat gets the BOS that a raw prompt would get, once.
        self.adds_bos_to_chats = False
        self.stated_infill_ids: Mapping[str, int] = {}  # By role. Only a GGUF file states them.
        self._quotings: dict[str, Quoting] = {}
        self.model_max_length = model_max_length
        self.special_tokens_map = dict(special_tokens)
        self.all_special_tokens = list(
            dict.fromkeys([*special_tokens.values(), *other_special_tokens])
        )
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens([name for name in self.all_special_tokens if name not in known])
        self.all_special_ids = [self._backend.token_to_id(name) for name in self.all_special_tokens]
        self.bos_token, self.bos_token_id = self._role("bos_token")
        self.eos_token, self.eos_token_id = self._role("eos_token")
        self.pad_token, self.pad_token_id = self._role("pad_token")
        self.unk_token, self.unk_token_id = self._role("unk_token")

        added = self._backend.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {id_: token.content for id_, token in added.items()}
        self.skipped_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self.vocab_size: int = self._backend.get_vocab_size(with_added_tokens=False)
        self._size = max(self.vocab_size, max(added, default=0) + 1)
        self.naming = _naming(self._backend)
        self.pieces = Pieces(self.naming, self._name_of)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        chat_template: str | os.PathLike[str] | None = None,
        *,
        clock: Callable[[], datetime] = datetime.now,
    ) -> "Tokenizer":
        """Reads a model's folder. `chat_template` goes to `use_chat_template`."""
        files = TokenizerFiles.read(Path(folder))
        try:
            tokenizer = cls(
                _build_backend(files),
                files.named_tokens,
                files.chat_templates,
                other_special_tokens=files.unnamed_tokens,
                model_max_length=files.config.get("model_max_length"),
                clock=clock,
            )
        except ModelLoadError:
            raise
        except Exception as error:  # The library raises plain Exception.
            raise ModelLoadError(
                f"tokenizer.json or tokenizer_config.json in {folder} is malformed: {error}"
            ) from error
        # Hashing the files is several times quicker than serializing the backend.
        tokenizer.digest = _digest(files.definition, files.family, json.dumps(files.config))
        if chat_template is not None:
            tokenizer.use_chat_template(chat_template)
        return tokenizer

    @functools.cached_property
    def digest(self) -> str:
        """Covers the vocabulary and the rules for splitting text."""
        return _digest(self._backend.to_str())

    @functools.cached_property
    def frame(self) -> Frame:
        return Frame.of(self._backend, pair=False)

    @functools.cached_property
    def pair_frame(self) -> Frame:
        return Frame.of(self._backend, pair=True)

    @functools.cached_property
    def infill_tokens(self) -> InfillTokens | None:
        return find_tokens(self.added_tokens, self.stated_infill_ids)

    def use_lower_case(self) -> None:
        """As in sentence-transformers, special tokens are still found by their own spelling."""
        own = [] if self._backend.normalizer is None else [self._backend.normalizer]
        self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])

    def use_chat_template(self, choice: str | os.PathLike[str]) -> None:
        """Replaces the model's template by a file's, by Jinja text or by one of its named ones."""
        self.chat_template = self.chat_templates.get(str(choice)) or read_chat_templates(choice)
        for name in self.chat_templates:  # Fail now, not at every request.
            self.get_chat_template(name)

    def __len__(self) -> int:
        """One more than the highest id, added tokens included."""
        return self._size

    def encode(
        self, text: str, add_special_tokens: bool = True, *, limit: int | None = None
    ) -> list[int]:
        """With `limit`, a text that has more ids than that may be read only until this shows."""
        require_unicode(text, "prompt")
        backend = self._backend
        if isinstance(text, ChatText):
            if self._chat_bos and text.startswith(self._chat_bos):
                add_special_tokens = False
            backend = self._breakable if text.breaks or self._folds else backend
            text = text.with_breaks()
        if len(text) <= WINDOW_CHARACTERS:
            check_cancelled()
            # Only the batch methods release the GIL.
            (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            return list(encoding.ids)
        frame = self.frame if add_special_tokens else Frame()
        ids = list(frame.before)
        shared: dict[int, int] = {}  # An int object for each token would take five times the room.
        for run in encode_in_windows(backend, text):
            ids += map(shared.setdefault, run, run)
            if limit is not None and len(ids) > limit:
                return ids
        ids += frame.after
        return ids

    def encode_phrase(self, text: str) -> list[int]:
        """For a few words, which take less time than getting the GIL back."""
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def offsets(self, text: str) -> Iterator[tuple[int, int]]:
        """Where each token of a raw text starts and ends, in characters."""
        return offsets_in_windows(self._backend, text)

    @functools.cached_property
    def _breakable(self) -> tokenizers.Tokenizer:
        return breakable(self._backend, self._controls)

    @functools.cached_property
    def _folds(self) -> bool:
        return folds_into(self._backend, self._controls)

    @property
    def _controls(self) -> frozenset[str]:
        names = self.added_tokens.values()  # Under some template, any of them may be structure.
        return control_tokens(self._special_names, names, names)

    @property
    def _special_names(self) -> list[str]:
        return [*self.all_special_tokens, *(self.added_tokens[id_] for id_ in self.skipped_ids)]

    @property
    def _chat_bos(self) -> str | None:
        adds = self.adds_bos_to_chats and self.frame.before == (self.bos_token_id,)
        return self.bos_token if adds else None

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> Encoding:
        if isinstance(text, str):
            ids = self.encode(text, add_special_tokens)
            return Encoding(input_ids=ids, attention_mask=[1] * len(ids))
        rows = [self.encode(item, add_special_tokens) for item in text]
        return Encoding(input_ids=rows, attention_mask=[[1] * len(row) for row in rows])

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str | None]:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens))

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = map(operator.index, token_ids if isinstance(token_ids, Iterable) else [token_ids])
        skipped = self.skipped_ids if skip_special_tokens else ()
        # One join would take 80 bytes a piece, and stall every other thread meanwhile.
        data = bytearray()
        for id_ in ids:
            if id_ not in skipped:
                data += self.pieces[id_]
        if self.naming.strips_first_space:
            data = data.removeprefix(b" ")
        return data.decode(errors=self.naming.errors)

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text; it may be part of a character."""
        return self.pieces[token_id]

    def token_text(self, token_id: int) -> str:
        """`token_bytes` as text, with U+FFFD for part of a character."""
        return self.pieces[token_id].decode(errors=self.naming.errors)

    @overload
    def convert_ids_to_tokens(self, ids: int) -> str | None: ...
    @overload
    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str | None]: ...
    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> str | list[str | None] | None:
        if isinstance(ids, Iterable):
            return [self._name_of(id_) for id_ in ids]
        return self._name_of(ids)

    @overload
    def convert_tokens_to_ids(self, tokens: str) -> int | None: ...  # type: ignore[overload-overlap]
    @overload
    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int | None]: ...
    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | list[int | None] | None:
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        token_id: int | None = self._backend.token_to_id(tokens)
        return self.unk_token_id if token_id is None else token_id

    def get_vocab(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def get_added_vocab(self) -> dict[str, int]:
        return {name: token_id for token_id, name in self.added_tokens.items()}

    def to_json(self) -> str:
        """The tokenizer as it runs, in the format of tokenizer.json."""
        return str(self._backend.to_str())

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        if self.chat_templates.keys() <= {"default"}:
            return self.chat_templates.get("default")
        return self.chat_templates

    @chat_template.setter
    def chat_template(self, value: str | dict[str, str] | None) -> None:
        self.chat_templates = {"default": value} if isinstance(value, str) else dict(value or {})

    def get_chat_template(self, chat_template: str | None = None, tools: object = None) -> str:
        """`chat_template` is a name or Jinja text. It is never opened as a file."""
        from tokenmill.text.template import compile_template

        if chat_template is None:
            has_own = tools is not None and "tool_use" in self.chat_templates
            chat_template = self.chat_templates.get("tool_use" if has_own else "default")
        if chat_template is None:
            names = f" It has templates named {sorted(self.chat_templates)}."
            raise VLLMValidationError(
                "The model has no default chat template; give one with --chat-template or "
                "chat_template=, or name a model that has one with --tokenizer or tokenizer=."
                + (names if self.chat_templates else ""),
                parameter="chat_template",
            )
        require_unicode(chat_template, "chat_template")
        source = self.chat_templates.get(chat_template) or unwrapped(chat_template)
        if not is_jinja(source):
            raise VLLMValidationError(
                "chat_template is neither Jinja text nor the name of one of the model's templates.",
                parameter="chat_template",
            )
        if "messages" not in compile_template(source).names:
            raise VLLMValidationError(
                "The chat template never reads `messages`, so the model would not see them. "
                "It needs a loop such as {% for message in messages %}.",
                parameter="chat_template",
            )
        return source

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = True,
        **template_kwargs: Any,
    ) -> Any:
        """As in transformers, for one conversation or a list. Messages are not rearranged."""
        for option in _TENSOR_OPTIONS:
            if template_kwargs.pop(option, None):
                raise UnsupportedError(f"{option} is not supported.", parameter=option)
        source = self.get_chat_template(chat_template, tools)
        quoting = self.quoting(source)
        variables = self.template_variables(tools, documents, template_kwargs)
        variables = quoting.quote_variables(variables)
        is_batch = bool(conversation) and isinstance(conversation[0], list | tuple)
        texts = [
            self.render(
                source,
                quoting.quote_messages(plain_data(messages, "messages")),
                variables,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            for messages in (conversation if is_batch else [conversation])
        ]
        text = texts if is_batch else texts[0]
        if not tokenize:
            return text
        encoding = self(text, add_special_tokens=False)
        return encoding if return_dict else encoding.input_ids

    def quoting(self, source: str) -> Quoting:
        """What keeps a caller's text as text under the template `source`."""
        from tokenmill.text.template import compile_template

        if (quoting := self._quotings.get(source)) is None:
            template = compile_template(source)
            texts = [*template.literals, *self.chat_templates.values()]
            controls = control_tokens(self._special_names, self.added_tokens.values(), texts)
            quoting = Quoting(controls, template.literals, template.cuts, self._folds)
            if len(self._quotings) >= _MAX_QUOTINGS:
                self._quotings.clear()
            self._quotings[source] = quoting
        return quoting

    def quoting_of(self, structure: Iterable[int]) -> Quoting:
        """The same for a prompt that no template writes, with these added tokens as its own."""
        names = [*self._special_names, *map(self.added_tokens.__getitem__, structure)]
        controls = control_tokens(names, self.added_tokens.values(), self.chat_templates.values())
        return Quoting(controls, (), (), self._folds)

    def template_variables(
        self, tools: object, documents: object, template_kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """What a template sees besides the messages, as plain data."""
        measure(template_kwargs, "chat_template_kwargs")
        variables = self.special_tokens_map | plain_data(template_kwargs, "chat_template_kwargs")
        for name, value in (("tools", tools), ("documents", documents)):
            measure(value, name)
            variables[name] = variables.get(name) if value is None else plain_data(value, name)
        return dict(variables)

    def render(
        self,
        source: str,
        messages: Sequence[Any],
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        """The prompt for messages and variables that are quoted. `encode` keeps them as text."""
        from tokenmill.text.template import TemplateRefusal, render

        try:
            text = render(
                source,
                messages,
                variables,
                clock=self.clock,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
        except TemplateRefusal as error:  # It may quote a message.
            error.args = (error.args[0].replace(BREAK, ""),)
            raise
        text = self.quoting(source).resolve(text)
        if bos := self._chat_bos:
            return ChatText("" if text.lstrip().startswith(bos) else bos) + text
        return text

    def _role(self, role: str) -> tuple[str | None, int | None]:
        name = self.special_tokens_map.get(role)
        return name, None if name is None else self._backend.token_to_id(name)

    def _name_of(self, token_id: int) -> str | None:
        if not 0 <= token_id <= _MAX_TOKEN_ID:
            raise VLLMValidationError(f"{token_id} is not a token id.", parameter="tokens")
        name: str | None = self._backend.id_to_token(token_id)
        return name


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _build_backend(files: TokenizerFiles) -> tokenizers.Tokenizer:
    backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(files.definition)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = bool(files.config.get("split_special_tokens"))
    _follow_class(backend, files)
    added = ({key: it[key] for key in _TOKEN_OPTIONS if key in it} for it in files.added_tokens)
    backend.add_tokens([tokenizers.AddedToken(**options) for options in added])
    return backend


def _follow_class(backend: tokenizers.Tokenizer, files: TokenizerFiles) -> None:
    """Some of transformers' classes split text their own way, whatever tokenizer.json says.

    GPT2Tokenizer is also named by models that were trained on another `Split` rule, such as
    Granite 4 and Phi-4. They keep their own.
    """
    prefix_space = files.config.get("add_prefix_space")
    byte_level = _naming(backend).byte_level
    if files.family == "GPT2" and byte_level and not _has_split_rule(backend):
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif files.family == "Llama" and not byte_level:
        scheme = "always" if files.config.get("legacy") else "first"
        scheme = "never" if prefix_space is False else scheme
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        backend.decoder = sentencepiece_decoder(has_prefix=scheme != "never")
    elif files.family in _WORD_PIECE_FAMILIES and isinstance(
        backend.model, tokenizers.models.WordPiece
    ):
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=files.config.get("tokenize_chinese_chars", True),
            strip_accents=files.config.get("strip_accents"),
            lowercase=files.config.get("do_lower_case", True),
        )
    elif files.family == "XLMRoberta" and isinstance(backend.model, tokenizers.models.Unigram):
        words = pre_tokenizers.Metaspace(
            prepend_scheme="never" if prefix_space is False else "always"
        )
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), words])


def sentencepiece_decoder(has_prefix: bool) -> decoders.Decoder:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix else steps)


def _has_split_rule(backend: tokenizers.Tokenizer) -> bool:
    rule = json.loads(backend.pre_tokenizer.__getstate__()) if backend.pre_tokenizer else {}
    return any(step.get("type") == "Split" for step in rule.get("pretokenizers", [rule]))


def _naming(backend: tokenizers.Tokenizer) -> TokenNaming:
    decoder = backend.decoder
    return TokenNaming.of_decoder(None if decoder is None else json.loads(decoder.__getstate__()))
