/* kvseq: a persistent, compressed KV cache for llama.cpp. This header is the whole C API.
 *
 * To cache a context's prompts, start at kvseq_attach(). To compress a state that llama.cpp saved, start at
 * kvseq_compress(); examples/roundtrip.c is a complete program that does so.
 *
 * Errors. No function throws, aborts or exits. A function that fails returns a status other than KVSEQ_OK and
 * leaves its outputs untouched, and kvseq_last_error() then gives the cause in one line.
 *
 * Pointers. A pointer is borrowed for the call, and must not be NULL unless the function's comment allows it.
 *
 * Threads. Any thread may call any function. A kvseq_cache must be used by one thread at a time, like the
 * context that it is attached to. Any number of threads and processes may share a cache's folder. */
#ifndef KVSEQ_H
#define KVSEQ_H

#include <stddef.h>
#include <stdint.h>

#define KVSEQ_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

struct llama_context;
struct llama_context_params;

typedef enum kvseq_status {
    KVSEQ_OK = 0,
    KVSEQ_ERR_ARGUMENT = 1,  /* An argument is NULL, or has a value that is not valid. */
    KVSEQ_ERR_IO = 2,        /* A file cannot be read or written. */
    KVSEQ_ERR_FORMAT = 3,    /* The input is empty, truncated, damaged, or not the kind of data that was expected. */
    KVSEQ_ERR_MODEL = 4,     /* The model is missing, unsuitable, or not the one that the input was made with. */
    KVSEQ_ERR_PROFILE = 5,   /* A calibration profile is missing or damaged, or cannot give the fidelity asked for. */
    KVSEQ_ERR_LLAMA = 6,     /* llama.cpp is missing, is not the version that kvseq was built for, or failed. */
    KVSEQ_ERR_BUSY = 7,      /* Another process kept the store locked for too long. */
    KVSEQ_ERR_MEMORY = 8,    /* There is too little memory. */
    KVSEQ_ERR_CANCELLED = 9, /* A progress callback asked to stop. */
    KVSEQ_ERR_INTERNAL = 10  /* kvseq has a bug. */
} kvseq_status;

/* Returns the cause of the calling thread's last failure. The text is valid until that thread calls kvseq again. */
KVSEQ_API const char *kvseq_last_error(void);

/* Returns kvseq's version, such as "0.1.0". */
KVSEQ_API const char *kvseq_version(void);

typedef enum kvseq_log_level { KVSEQ_LOG_NOTE = 0, KVSEQ_LOG_WARNING = 1 } kvseq_log_level;
typedef void (*kvseq_log_fn)(kvseq_log_level level, const char *message, void *user);

/* Sends kvseq's notes and warnings to `handler`, with `user` as its last argument. Any thread may call the
 * handler. A NULL handler restores the default, which writes to stderr. */
KVSEQ_API void kvseq_set_log(kvseq_log_fn handler, void *user);

/* Names the libllama that kvseq must use.
 *
 * kvseq does not link llama.cpp. It binds at run time to the copy that the process has loaded, so that there is
 * never a second one. Call this function before any other if that copy's symbols are not global. If the process
 * has no copy, kvseq looks in LLAMA_CPP_LIB_PATH, beside its own library, and in llama-cpp-python's folder.
 * Once kvseq is bound to a libllama, it stays bound to that one. */
KVSEQ_API kvseq_status kvseq_use_llama(const char *library_path);

/* ---- Results ---- */

/* Bytes that kvseq returns, which the caller frees with kvseq_buffer_free(). A report is a buffer that holds one
 * JSON object in UTF-8, with no terminating zero. It is what the matching command prints with --json: see
 * docs/cli.md. */
typedef struct kvseq_buffer kvseq_buffer;

/* Sets `*buffer` to a new buffer that holds a copy of `data`. `data` may be NULL if `size` is 0. */
KVSEQ_API kvseq_status kvseq_buffer_new(const void *data, size_t size, kvseq_buffer **buffer);
/* Returns the buffer's bytes, which are valid until the buffer is freed. */
KVSEQ_API const void *kvseq_buffer_data(const kvseq_buffer *buffer);
KVSEQ_API size_t kvseq_buffer_size(const kvseq_buffer *buffer);
/* Frees a buffer. `buffer` may be NULL. */
KVSEQ_API void kvseq_buffer_free(kvseq_buffer *buffer);

/* ---- Options ---- */

/* A set of named options, whose values are text. Each function reads the options that concern it.
 *
 * The model, and all that changes its KV:
 *   model                  The path of the GGUF file, or of the first file if the model is split.
 *   lora                   The path of a LoRA adapter. May be repeated.
 *   control-vector         The path of a control vector. May be repeated.
 *   lora-scaled, control-vector-scaled
 *                          "PATH:SCALE". May be repeated.
 *   control-vector-layers  "FIRST:LAST". Default: all layers.
 *   override-kv            "KEY=TYPE:VALUE", as in llama.cpp. May be repeated.
 *   override               Any text that stands for some other change to the model. May be repeated.
 *   ctx-size, flash-attn, cache-type-k, cache-type-v, rope-freq-base, rope-freq-scale, rope-scale, rope-scaling,
 *   yarn-orig-ctx, yarn-ext-factor, yarn-attn-factor, yarn-beta-fast, yarn-beta-slow
 *                          As in llama.cpp. These are for the functions that load the model themselves, and for
 *                          kvseq_attach_engine().
 *
 * The store:
 *   directory              The cache's folder. Default: KVSEQ_DIR, or else the platform's cache folder.
 *   max-size               The store's size cap, such as "500M" or "1.5 GiB". Default: KVSEQ_MAX_SIZE, or else
 *                          a quarter of the space available on the disk, up to 20 GiB.
 *   hot-size               How much of that new KV may take before it is compressed; "0" compresses it at once.
 *                          Default: KVSEQ_HOT_SIZE, or else a quarter of the cap.
 *   auto-calibrate         "on" fits a profile on that KV when the host is idle, and "off" never does. "all" fits
 *                          on prompts that have a namespace too. Default: KVSEQ_AUTO_CALIBRATE, or else "on".
 *   namespace              A name that keeps users apart. Entries are shared within one namespace only.
 *   shared                 The folder of a shared store. A cache reads from it, and only "push" writes to it.
 *   shared-timeout         The seconds allowed for one exchange with the shared store. Default: 10 for a cache,
 *                          and 3600 for "push" and "pull".
 *   publish-profile        "on" lets "push" publish a profile that was fitted on stored prompts. Default: "off".
 *
 * Compression:
 *   level                  "lossless", "high" (the default), "compact" or "replay".
 *   kl                     A KL divergence to aim at, in place of a level. It needs a profile.
 *   profile                The path of a calibration profile, in place of the one in the cache's folder.
 *   predictor              "linear" (the default), "draft" or "topk". A cache takes only the first two.
 *   model-draft            The path of a draft model, for those predictors and for calibration.
 *   top-k                  How many candidates for each token the "topk" predictor evaluates. Default: 4.
 *   reuse-edits            "on" reuses the stored KV of text that has moved, or that follows an edit. That is
 *                          approximate. Default: "off".
 *   share-prefills         "on" has a prompt wait for another sequence that is prefilling the same prefix, and copy
 *                          its KV. The host must advance all of its prompts in turn, with a time limit, and must
 *                          call kvseq_save() or kvseq_begin() before it removes or moves any of a prompt's KV, and
 *                          when it gives a prompt up. Default: "off".
 *   deltas                 "on" codes near-duplicate prompts against each other, which can exceed a level's KL.
 *                          Such caches share entries only with each other. Default: "off".
 *
 * Hardware:
 *   threads                How many threads kvseq computes on. Default: every core.
 *   n-gpu-layers           As in llama.cpp. If it is set and is not 0, the codec's matrix products run on the
 *                          GPU too.
 *
 * Calibration and measurement:
 *   text                   A file to calibrate or measure on. May be repeated. For kvseq_manage(), a file that
 *                          holds the prompt.
 *   tokens                 How many tokens to calibrate on, or to measure with.
 *   text-seed              The seed for the sample text that calibration has the model write. The default is 0. */
typedef struct kvseq_options kvseq_options;

/* Returns new options, each at its default, or NULL if there is no memory. */
KVSEQ_API kvseq_options *kvseq_options_new(void);
/* Sets one option. Fails with KVSEQ_ERR_ARGUMENT if the name is unknown, or the value does not parse. */
KVSEQ_API kvseq_status kvseq_options_set(kvseq_options *options, const char *name, const char *value);
/* Frees options. `options` may be NULL. */
KVSEQ_API void kvseq_options_free(kvseq_options *options);

/* A function that gets or puts one object of a shared store, for a store that is not a folder.
 *
 * If `data` is NULL, the function gets the object called `name`. It sets `*result` to a buffer from
 * kvseq_buffer_new() that holds the object, or leaves `*result` NULL if there is no such object. Otherwise it
 * puts the `size` bytes at `data` under that name.
 *
 * The function must return within `seconds`. If it fails, it may set `*result` to the cause, as text. kvseq frees
 * `*result`. Several threads may call the function at once, until every call that was given these options has
 * returned, and every cache that was attached with them has been detached. */
typedef kvseq_status (*kvseq_transfer_fn)(const char *name, const void *data, size_t size, double seconds,
                                          kvseq_buffer **result, void *user);
/* Reaches the shared store through `transfer`, in place of the option "shared". `user` may be NULL. */
KVSEQ_API kvseq_status kvseq_options_set_shared(kvseq_options *options, kvseq_transfer_fn transfer, void *user);

/* ---- States as bytes ---- */

/* Compresses a sequence or context state of the options' model, and sets `*packed` to the bytes of a .kvsq file.
 * `state` is what llama.cpp saved to a buffer or to a file. A state whose layout kvseq does not know is kept
 * losslessly, at any level.
 *
 * Any bytes are safe to pass. `state` may be NULL if `size` is 0, which fails with KVSEQ_ERR_FORMAT. */
KVSEQ_API kvseq_status kvseq_compress(const kvseq_options *options, const void *state, size_t size,
                                      kvseq_buffer **packed);

/* Sets `*state` to the state that the bytes of a .kvsq file hold, in the form in which llama.cpp saved it. The
 * options must name the model that it was compressed with.
 *
 * Any bytes are safe to pass. `packed` may be NULL if `size` is 0, which fails with KVSEQ_ERR_FORMAT. */
KVSEQ_API kvseq_status kvseq_decompress(const kvseq_options *options, const void *packed, size_t size,
                                        kvseq_buffer **state);

/* Checks the bytes of a .kvsq file, and describes them in a report. It needs no model. */
KVSEQ_API kvseq_status kvseq_inspect(const void *packed, size_t size, kvseq_buffer **report);

/* ---- A cache on a context ----
 *
 * The host is the program that owns the context. It evaluates a prompt in this loop:
 *
 *     kvseq_begin(cache, sequence, NULL, tokens, n_tokens, n_held);
 *     while (n_held < n_tokens) {
 *         kvseq_advance(cache, sequence, n_held, -1, &step);
 *         evaluate the tokens from step.n_ready up to step.stop;
 *         n_held = step.stop;
 *     }
 *     generate the answer;
 *     kvseq_end(cache, sequence, &record);
 *     kvseq_log_request(cache, the record's bytes, their count, &report);
 *     kvseq_save(cache, sequence, the prompt's and the answer's tokens, their count);
 */

typedef struct kvseq_cache kvseq_cache;

/* Opens the cache for `context`, which was made with `params`, and sets `*cache`. Free it with kvseq_detach().
 *
 * A context cannot be asked which model or adapters it has, so the options must name the model and all that
 * changes it. Set the adapters on the context first, and do not change them afterwards.
 *
 * The call empties the context's memory, and evaluates a short probe in it to learn its state's layout. If the
 * cache's folder cannot be used, that is a warning and not a failure. */
KVSEQ_API kvseq_status kvseq_attach(const kvseq_options *options, struct llama_context *context,
                                    const struct llama_context_params *params, kvseq_cache **cache);

/* The functions through which a cache reaches one sequence of any version of llama.cpp, in any process. kvseq calls
 * them only within the functions of this header, on the caller's thread.
 *
 * A state is a sequence buffer: the u32 0xaf143cd8, an i32 that is ignored, and then the bytes that llama.cpp saves of
 * the sequence's memory. Each function returns 0 if it fails. */
typedef struct kvseq_engine {
    /* Empties the sequence, evaluates the tokens in it, and returns how many it then holds. */
    size_t (*evaluate)(const int32_t *tokens, size_t n_tokens, void *user);
    /* Returns how many tokens the sequence holds. */
    size_t (*length)(void *user);
    /* Keeps at most the first `n_tokens`, and returns how many are left. It must empty the sequence if the model
     * cannot go back that far. */
    size_t (*truncate)(size_t n_tokens, void *user);
    /* Returns the size of the sequence's state. Unless `state` is NULL, it also copies the state to the `size` bytes
     * there. */
    size_t (*read)(void *state, size_t size, void *user);
    /* Replaces the sequence with a state of `n_tokens` tokens, and returns how many it then holds. */
    size_t (*write)(const void *state, size_t size, size_t n_tokens, void *user);
} kvseq_engine;

/* Opens a cache as kvseq_attach() does, but with no libllama. Its codec runs on the CPU. The engine's
 * functions act on the sequence that the current call names, which may be from 0 to 1023.
 * `*engine` is copied, and `user` may be NULL.
 *
 * The options must also give the sequence's ctx-size, and any RoPE settings. The call evaluates two short probes,
 * and fails with KVSEQ_ERR_LLAMA if their states have a layout that kvseq does not know. */
KVSEQ_API kvseq_status kvseq_attach_engine(const kvseq_options *options, const kvseq_engine *engine, void *user,
                                           kvseq_cache **cache);

/* Adds the context of a draft model for speculative decoding, which has the same sequences as the cache's own
 * context. From then on the cache saves and restores both. The options name the draft model.
 *
 * `reads_target` is 0 for a plain model, and not 0 for one that reads the target's hidden states (MTP, EAGLE).
 * Call this at most once, before any prompt. */
KVSEQ_API kvseq_status kvseq_attach_draft(kvseq_cache *cache, const kvseq_options *options,
                                          struct llama_context *context, const struct llama_context_params *params,
                                          int reads_target);

/* Returns whether a sequence can be trimmed at any token, as speculative decoding needs. The result is 0 if the
 * model is recurrent, has a sliding window, or has a layout that kvseq does not know. Such a model is cached
 * through checkpoints. */
KVSEQ_API int kvseq_can_rewind(const kvseq_cache *cache);

/* Returns whether the model's checkpoints hold a sliding window. */
KVSEQ_API int kvseq_has_window(const kvseq_cache *cache);

/* Names the multimodal projector that encodes the media which are added from now on. `path` is its GGUF, which this
 * reads, so call it when the host loads that file. `settings` is any text for all else that changes the projector's
 * output, such as its limits on an image's tokens. */
KVSEQ_API kvseq_status kvseq_set_projector(kvseq_cache *cache, const char *path, const char *settings);

/* One chunk of an image or of audio, as libmtmd cuts a prompt. */
typedef struct kvseq_medium {
    /* A cryptographic digest of the content, as text. The chunks of one file may share it. */
    const char *id;
    /* How many cells it takes, and how many positions. They differ only under M-RoPE. */
    size_t n_tokens;
    size_t n_positions;
    /* For each token, its position in the sequence, then x, then y. NULL if it has consecutive positions like text. */
    const int32_t *positions;
} kvseq_medium;

/* Writes to `tokens` the `n_tokens` negative tokens that stand for a medium in the sequence's next prompt. Add each
 * of a prompt's media before kvseq_begin(). The functions here count those tokens like any others, and neither
 * restore a part of a medium nor stop within one. The functions of a kvseq_engine count positions.
 *
 * Fails with KVSEQ_ERR_MODEL if the medium cannot be cached. The host then ends the cache's prompt before it. */
KVSEQ_API kvseq_status kvseq_add_medium(kvseq_cache *cache, int32_t sequence, const kvseq_medium *medium,
                                        int32_t *tokens);

/* Sets `*result` to an array of int32_t: tokens that have the same text as `tokens`, and that match more of what is
 * stored, or else `tokens` themselves. A model may generate text in other tokens than the tokenizer gives it when it
 * comes back. Control tokens match only themselves.
 *
 * Call this for a prompt that came as text, and use the result as the prompt. It waits for the store for at most half
 * a second. `sequence` and `request` are as they will be in kvseq_begin(). */
KVSEQ_API kvseq_status kvseq_retokenize(kvseq_cache *cache, int32_t sequence, const kvseq_options *request,
                                        const int32_t *tokens, size_t n_tokens, kvseq_buffer **result);

/* Tells the next kvseq_begin() that the sequence's KV is exact for its first `n_exact` tokens, and approximate after
 * them. Only a host that shifts KV, or moves it between sequences, needs this: the cache remembers what it did itself.
 */
KVSEQ_API kvseq_status kvseq_note_exact(kvseq_cache *cache, int32_t sequence, size_t n_exact);

/* Starts a prompt on a sequence, and ends that sequence's previous prompt. The sequence must hold the prompt's
 * first `n_held` tokens already, and the call removes everything after them. With no tokens, the call only ends
 * the previous prompt and empties the sequence.
 *
 * `request` may be NULL. Otherwise its namespace, LoRAs and reuse-edits replace, for this prompt, those given to
 * kvseq_attach(). Set those LoRAs on the context first. The first use of a set of LoRAs empties the sequence,
 * because kvseq evaluates its probe there. */
KVSEQ_API kvseq_status kvseq_begin(kvseq_cache *cache, int32_t sequence, const kvseq_options *request,
                                   const int32_t *tokens, size_t n_tokens, size_t n_held);

/* What kvseq_advance() did, and what the host must do next. */
typedef struct kvseq_step {
    /* How many of the prompt's tokens the sequence now holds. The prompt's last token is never restored, since
     * the host needs its logits. This is less than `n_held` if the model could not be rewound to `n_held`, or if
     * KV that was restored earlier is too coarse to be among this prompt's last tokens. */
    size_t n_ready;
    /* The KV after this many tokens is approximate. It equals `n_ready` unless the prompt has "reuse-edits". */
    size_t n_exact;
    /* The host must evaluate no further than this position before it calls kvseq_advance() again. */
    size_t stop;
    /* Not 0 while a restore is under way. The host must leave the sequence alone, and call again. */
    int is_restoring;
    /* Not 0 if the context is full. Unless the host frees other sequences first, the restore ends where it is. */
    int needs_room;
} kvseq_step;

/* Does what is due now that the sequence holds `n_held` of the prompt's tokens, and fills in `*step`. That is
 * to restore from the store, if that saves more time than it takes, or to take a checkpoint.
 *
 * Other threads read and decode. The call waits for them for up to `seconds`, or until they finish if `seconds`
 * is negative. A store that is damaged, unreadable, of a newer version or slower than prefilling is not a
 * failure: it causes a miss and a warning. */
KVSEQ_API kvseq_status kvseq_advance(kvseq_cache *cache, int32_t sequence, size_t n_held, double seconds,
                                     kvseq_step *step);

/* Stores what the sequence holds of the prompt so far, if enough of that is new, so that a crash does not lose a long
 * prefill. It first waits up to 0.1 seconds for what it stored last. It is cheap enough to call before every batch,
 * those of the answer too, and does nothing once the request has ended. */
KVSEQ_API kvseq_status kvseq_save_progress(kvseq_cache *cache, int32_t sequence, size_t n_held);

/* Ends the sequence's request, and sets `*record` to a report of what the cache did for it. That is an empty object if
 * it had ended already. docs/cli.md lists the fields, under `cache log`.
 *
 * The record is not counted or logged until the host passes it to kvseq_log_request(). If the host does not call this
 * function, then kvseq_save(), kvseq_flush() or the next kvseq_begin() ends the request and logs it. */
KVSEQ_API kvseq_status kvseq_end(kvseq_cache *cache, int32_t sequence, kvseq_buffer **record);

/* Adds a request's record, `size` bytes of JSON, to the store's statistics and log. The host may have corrected the
 * record, or made it by itself: a count that is absent is 0, and a reason that is absent is "not_cached".
 *
 * The report has a "line" that describes the request to a person, and "counters": what it added to each statistic. */
KVSEQ_API kvseq_status kvseq_log_request(kvseq_cache *cache, const char *record, size_t size, kvseq_buffer **report);

/* Stores those of the sequence's first `n_tokens` tokens that are not stored yet.
 *
 * The call copies the state and returns. Other threads write it, and their failures are warnings.
 * If earlier saves hold too much memory, the call waits for them no longer than these tokens take to prefill,
 * and if they still do, it stores nothing.
 *
 * The KV must depend on the tokens alone: it was never shifted, holds no media but the prompt's, and was built only
 * on what this cache restored or kvseq_note_exact() described.
 * Fails with KVSEQ_ERR_ARGUMENT if the sequence holds fewer than `n_tokens` tokens. */
KVSEQ_API kvseq_status kvseq_save(kvseq_cache *cache, int32_t sequence, const int32_t *tokens, size_t n_tokens);

/* Proposes draft tokens that follow `tokens`, from the stored sequences of the prompt's namespace. Writes up to
 * `max_tokens` of them to `draft_tokens`, and returns their count, or 0 after any failure. The host must verify
 * them. */
KVSEQ_API size_t kvseq_draft(kvseq_cache *cache, int32_t sequence, const int32_t *tokens, size_t n_tokens,
                             int32_t *draft_tokens, size_t max_tokens);

/* Returns the store's size on disk, in bytes. If the disk is slow to answer, it returns the last size known.
 * Any thread may call this at any time. `cache` may be NULL, which gives 0. */
KVSEQ_API uint64_t kvseq_store_size(const kvseq_cache *cache);

/* Reports that the host prefilled `n_tokens` tokens in `seconds`. From these reports the cache decides when a
 * restore is faster than a prefill. */
KVSEQ_API void kvseq_note_prefill(kvseq_cache *cache, size_t n_tokens, double seconds);

/* Says whether the host is idle: it has no request, and is not using the context. It starts out busy.
 *
 * Once it has been idle for three seconds, other threads calibrate its model on the stored KV, and compress what has
 * gone cold. They pause as soon as it is busy again, and never touch the context. The call is cheap enough to make
 * around every batch. Any thread may make it at any time. `cache` may be NULL. */
KVSEQ_API void kvseq_set_idle(kvseq_cache *cache, int is_idle);

/* Returns whether any save is still being compressed or written. `cache` may be NULL, which gives 0. */
KVSEQ_API int kvseq_is_saving(const kvseq_cache *cache);

/* Waits until every save is on disk.
 *
 * If `seconds` is not negative, the call gives up after that long on what is still unwritten. A prompt is saved
 * from its start to its end, so the part that was written can be restored. Saves fail once another process has
 * held the store's lock for 30 seconds without writing.
 *
 * In a long conversation with a model that needs checkpoints, a checkpoint stays in memory if it lies within
 * 128 tokens of the last one on disk. */
KVSEQ_API kvseq_status kvseq_flush(kvseq_cache *cache, double seconds);

/* Flushes, and checks that this prompt is stored. Fails with KVSEQ_ERR_IO unless the prompt would be restored up
 * to its last token. If `pin` is not 0, the call also protects the prompt from eviction. */
KVSEQ_API kvseq_status kvseq_confirm(kvseq_cache *cache, const int32_t *tokens, size_t n_tokens, int pin);

/* Flushes and frees a cache. `cache` may be NULL.
 *
 * This flush waits 2 seconds for a stalled lock, where kvseq_flush() waits 30, and does not wait again for saves
 * that an earlier flush gave up on. The call does not touch the context, which may have been freed already. */
KVSEQ_API void kvseq_detach(kvseq_cache *cache);

/* ---- Managing the store ---- */

/* Runs one action of `kvseq cache`, and sets `*report`. A prompt is text of `prompt_size` bytes, and an id is one
 * that "list" reported. Pass NULL for `id` or `prompt` when it is not used.
 *
 *   "stats", "log", "list"                take neither.
 *   "verify", "purge"                     take neither.
 *   "why", "pull"                         take a prompt, and need the options' model.
 *   "pin", "unpin", "remove", "push"      take either an id, or a prompt with the options' model.
 *
 * Three more actions serve `kvseq dashboard`, and their reports may change with any release: "trie" takes neither,
 * "text" takes an id, and "compare" takes as its id the "branch" of a request in the log. */
KVSEQ_API kvseq_status kvseq_manage(const kvseq_options *options, const char *action, const char *id,
                                    const char *prompt, size_t prompt_size, kvseq_buffer **report);

/* ---- Calibration and measurement ---- */

/* A function that is told of progress from time to time, on the caller's thread. `fraction` goes from 0 to 1.
 * It returns 0 to stop the work, which then fails with KVSEQ_ERR_CANCELLED. */
typedef int (*kvseq_progress_fn)(const char *phase, double fraction, void *user);

/* Fits a profile to the options' model, or adapts a related model's profile, and installs it in the cache's
 * folder. This takes minutes. After KVSEQ_ERR_CANCELLED or a crash, the same call resumes where it stopped.
 * `progress` may be NULL. */
KVSEQ_API kvseq_status kvseq_calibrate(const kvseq_options *options, kvseq_progress_fn progress, void *user,
                                       kvseq_buffer **report);

/* Compresses all that is stored raw, as `kvseq cache compact` does. Each model that has no profile, and enough raw
 * KV, is calibrated on that first. The options' model, if given, stands in for one whose file has moved. This needs
 * no libllama. After KVSEQ_ERR_CANCELLED or a crash, the same call resumes. `progress` may be NULL. */
KVSEQ_API kvseq_status kvseq_compact(const kvseq_options *options, kvseq_progress_fn progress, void *user,
                                     kvseq_buffer **report);

/* Measures the size, fidelity and restore time of each level on the options' texts, beside the size and fidelity
 * of llama.cpp's quantized caches. `progress` may be NULL. */
KVSEQ_API kvseq_status kvseq_measure(const kvseq_options *options, kvseq_progress_fn progress, void *user,
                                     kvseq_buffer **report);

#ifdef __cplusplus
}
#endif

#endif
