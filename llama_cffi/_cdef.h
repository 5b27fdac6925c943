// Written by `python build_llama.py cdef`. Do not edit.
#define LLAMA_DEFAULT_SEED ...
#define LLAMA_DRY_MAX_SEQ_BREAKERS ...
#define LLAMA_FILE_MAGIC_GGLA ...
#define LLAMA_FILE_MAGIC_GGSN ...
#define LLAMA_FILE_MAGIC_GGSQ ...
#define LLAMA_SESSION_MAGIC ...
#define LLAMA_SESSION_VERSION ...
#define LLAMA_STATE_SEQ_FLAGS_NONE ...
#define LLAMA_STATE_SEQ_FLAGS_ON_DEVICE ...
#define LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY ...
#define LLAMA_STATE_SEQ_FLAGS_SWA_ONLY ...
#define LLAMA_STATE_SEQ_MAGIC ...
#define LLAMA_STATE_SEQ_VERSION ...
#define LLAMA_TOKEN_NULL ...
struct ggml_context;
struct ggml_cgraph;
enum ggml_type {
  GGML_TYPE_F32 = 0,
  GGML_TYPE_F16 = 1,
  GGML_TYPE_Q4_0 = 2,
  GGML_TYPE_Q4_1 = 3,
  GGML_TYPE_Q5_0 = 6,
  GGML_TYPE_Q5_1 = 7,
  GGML_TYPE_Q8_0 = 8,
  GGML_TYPE_Q8_1 = 9,
  GGML_TYPE_Q2_K = 10,
  GGML_TYPE_Q3_K = 11,
  GGML_TYPE_Q4_K = 12,
  GGML_TYPE_Q5_K = 13,
  GGML_TYPE_Q6_K = 14,
  GGML_TYPE_Q8_K = 15,
  GGML_TYPE_IQ2_XXS = 16,
  GGML_TYPE_IQ2_XS = 17,
  GGML_TYPE_IQ3_XXS = 18,
  GGML_TYPE_IQ1_S = 19,
  GGML_TYPE_IQ4_NL = 20,
  GGML_TYPE_IQ3_S = 21,
  GGML_TYPE_IQ2_S = 22,
  GGML_TYPE_IQ4_XS = 23,
  GGML_TYPE_I8 = 24,
  GGML_TYPE_I16 = 25,
  GGML_TYPE_I32 = 26,
  GGML_TYPE_I64 = 27,
  GGML_TYPE_F64 = 28,
  GGML_TYPE_IQ1_M = 29,
  GGML_TYPE_BF16 = 30,
  GGML_TYPE_TQ1_0 = 34,
  GGML_TYPE_TQ2_0 = 35,
  GGML_TYPE_MXFP4 = 39,
  GGML_TYPE_NVFP4 = 40,
  GGML_TYPE_Q1_0 = 41,
  GGML_TYPE_Q2_0 = 42,
  GGML_TYPE_F8_E4M3 = 43,
  GGML_TYPE_COUNT = 44
};
enum ggml_log_level {
  GGML_LOG_LEVEL_NONE = 0,
  GGML_LOG_LEVEL_DEBUG = 1,
  GGML_LOG_LEVEL_INFO = 2,
  GGML_LOG_LEVEL_WARN = 3,
  GGML_LOG_LEVEL_ERROR = 4,
  GGML_LOG_LEVEL_CONT = 5
};
typedef bool (*ggml_abort_callback)(void *data);
const char *ggml_version(void);
const char *ggml_commit(void);
int64_t ggml_blck_size(enum ggml_type type);
size_t ggml_type_size(enum ggml_type type);
size_t ggml_row_size(enum ggml_type type, int64_t ne);
const char *ggml_type_name(enum ggml_type type);
typedef void (*ggml_log_callback)(enum ggml_log_level level, const char *text, void *user_data);
void ggml_log_set(ggml_log_callback log_callback, void *user_data);
enum ggml_sched_priority {
  GGML_SCHED_PRIO_LOW = -1,
  GGML_SCHED_PRIO_NORMAL,
  GGML_SCHED_PRIO_MEDIUM,
  GGML_SCHED_PRIO_HIGH,
  GGML_SCHED_PRIO_REALTIME
};
struct ggml_threadpool_params {
  bool cpumask[512];
  int n_threads;
  enum ggml_sched_priority prio;
  uint32_t poll;
  bool strict_cpu;
  bool paused;
};
struct ggml_threadpool;
typedef struct ggml_threadpool *ggml_threadpool_t;
struct ggml_threadpool_params ggml_threadpool_params_default(int n_threads);
typedef struct ggml_backend_buffer_type *ggml_backend_buffer_type_t;
typedef struct ggml_backend *ggml_backend_t;
typedef struct ggml_backend_reg *ggml_backend_reg_t;
typedef struct ggml_backend_device *ggml_backend_dev_t;
const char *ggml_backend_buft_name(ggml_backend_buffer_type_t buft);
void ggml_backend_free(ggml_backend_t backend);
enum ggml_backend_dev_type {
  GGML_BACKEND_DEVICE_TYPE_CPU,
  GGML_BACKEND_DEVICE_TYPE_GPU,
  GGML_BACKEND_DEVICE_TYPE_IGPU,
  GGML_BACKEND_DEVICE_TYPE_ACCEL,
  GGML_BACKEND_DEVICE_TYPE_META
};
const char *ggml_backend_dev_name(ggml_backend_dev_t device);
const char *ggml_backend_dev_description(ggml_backend_dev_t device);
void ggml_backend_dev_memory(ggml_backend_dev_t device, size_t *free, size_t *total);
enum ggml_backend_dev_type ggml_backend_dev_type(ggml_backend_dev_t device);
ggml_backend_reg_t ggml_backend_dev_backend_reg(ggml_backend_dev_t device);
ggml_backend_t ggml_backend_dev_init(ggml_backend_dev_t device, const char *params);
ggml_backend_buffer_type_t ggml_backend_dev_buffer_type(ggml_backend_dev_t device);
const char *ggml_backend_reg_name(ggml_backend_reg_t reg);
size_t ggml_backend_reg_dev_count(ggml_backend_reg_t reg);
ggml_backend_dev_t ggml_backend_reg_dev_get(ggml_backend_reg_t reg, size_t index);
void *ggml_backend_reg_get_proc_address(ggml_backend_reg_t reg, const char *name);
size_t ggml_backend_reg_count(void);
ggml_backend_reg_t ggml_backend_reg_get(size_t index);
ggml_backend_reg_t ggml_backend_reg_by_name(const char *name);
size_t ggml_backend_dev_count(void);
ggml_backend_dev_t ggml_backend_dev_get(size_t index);
ggml_backend_dev_t ggml_backend_dev_by_name(const char *name);
ggml_backend_dev_t ggml_backend_dev_by_type(enum ggml_backend_dev_type type);
void ggml_backend_load_all_from_path(const char *dir_path);
typedef bool (*ggml_backend_sched_eval_callback)(struct ggml_tensor *t, bool ask, void *user_data);
enum ggml_numa_strategy {
  GGML_NUMA_STRATEGY_DISABLED = 0,
  GGML_NUMA_STRATEGY_DISTRIBUTE = 1,
  GGML_NUMA_STRATEGY_ISOLATE = 2,
  GGML_NUMA_STRATEGY_NUMACTL = 3,
  GGML_NUMA_STRATEGY_MIRROR = 4,
  GGML_NUMA_STRATEGY_COUNT
};
struct ggml_opt_dataset;
struct ggml_opt_context;
struct ggml_opt_result;
typedef struct ggml_opt_dataset *ggml_opt_dataset_t;
typedef struct ggml_opt_context *ggml_opt_context_t;
typedef struct ggml_opt_result *ggml_opt_result_t;
enum ggml_opt_optimizer_type {
  GGML_OPT_OPTIMIZER_TYPE_ADAMW,
  GGML_OPT_OPTIMIZER_TYPE_SGD,
  GGML_OPT_OPTIMIZER_TYPE_COUNT
};
struct ggml_opt_optimizer_params {
  struct {
    float alpha;
    float beta1;
    float beta2;
    float eps;
    float wd;
  } adamw;
  struct {
    float alpha;
    float wd;
  } sgd;
};
typedef struct ggml_opt_optimizer_params (*ggml_opt_get_optimizer_params)(void *userdata);
typedef void (*ggml_opt_epoch_callback)(bool train, ggml_opt_context_t opt_ctx, ggml_opt_dataset_t dataset, ggml_opt_result_t result, int64_t ibatch, int64_t ibatch_max, int64_t t_start_us);
enum gguf_type {
  GGUF_TYPE_UINT8 = 0,
  GGUF_TYPE_INT8 = 1,
  GGUF_TYPE_UINT16 = 2,
  GGUF_TYPE_INT16 = 3,
  GGUF_TYPE_UINT32 = 4,
  GGUF_TYPE_INT32 = 5,
  GGUF_TYPE_FLOAT32 = 6,
  GGUF_TYPE_BOOL = 7,
  GGUF_TYPE_STRING = 8,
  GGUF_TYPE_ARRAY = 9,
  GGUF_TYPE_UINT64 = 10,
  GGUF_TYPE_INT64 = 11,
  GGUF_TYPE_FLOAT64 = 12,
  GGUF_TYPE_COUNT
};
struct gguf_context;
struct gguf_init_params {
  bool no_alloc;
  struct ggml_context **ctx;
};
typedef size_t (*gguf_reader_callback_t)(void *userdata, void *output, uint64_t offset, size_t len);
struct gguf_context *gguf_init_empty(void);
struct gguf_context *gguf_init_from_file_ptr(FILE *file, struct gguf_init_params params);
struct gguf_context *gguf_init_from_file(const char *fname, struct gguf_init_params params);
struct gguf_context *gguf_init_from_buffer(const void *data, size_t size, struct gguf_init_params params);
struct gguf_context *gguf_init_from_callback(gguf_reader_callback_t callback, void *userdata, size_t max_chunk_read, uint64_t max_expected_size, struct gguf_init_params params);
void gguf_free(struct gguf_context *ctx);
const char *gguf_type_name(enum gguf_type type);
uint32_t gguf_get_version(const struct gguf_context *ctx);
size_t gguf_get_alignment(const struct gguf_context *ctx);
size_t gguf_get_data_offset(const struct gguf_context *ctx);
int64_t gguf_get_n_kv(const struct gguf_context *ctx);
int64_t gguf_find_key(const struct gguf_context *ctx, const char *key);
const char *gguf_get_key(const struct gguf_context *ctx, int64_t key_id);
enum gguf_type gguf_get_kv_type(const struct gguf_context *ctx, int64_t key_id);
enum gguf_type gguf_get_arr_type(const struct gguf_context *ctx, int64_t key_id);
uint8_t gguf_get_val_u8(const struct gguf_context *ctx, int64_t key_id);
int8_t gguf_get_val_i8(const struct gguf_context *ctx, int64_t key_id);
uint16_t gguf_get_val_u16(const struct gguf_context *ctx, int64_t key_id);
int16_t gguf_get_val_i16(const struct gguf_context *ctx, int64_t key_id);
uint32_t gguf_get_val_u32(const struct gguf_context *ctx, int64_t key_id);
int32_t gguf_get_val_i32(const struct gguf_context *ctx, int64_t key_id);
float gguf_get_val_f32(const struct gguf_context *ctx, int64_t key_id);
uint64_t gguf_get_val_u64(const struct gguf_context *ctx, int64_t key_id);
int64_t gguf_get_val_i64(const struct gguf_context *ctx, int64_t key_id);
double gguf_get_val_f64(const struct gguf_context *ctx, int64_t key_id);
bool gguf_get_val_bool(const struct gguf_context *ctx, int64_t key_id);
const char *gguf_get_val_str(const struct gguf_context *ctx, int64_t key_id);
const void *gguf_get_val_data(const struct gguf_context *ctx, int64_t key_id);
size_t gguf_get_arr_n(const struct gguf_context *ctx, int64_t key_id);
const void *gguf_get_arr_data(const struct gguf_context *ctx, int64_t key_id);
const char *gguf_get_arr_str(const struct gguf_context *ctx, int64_t key_id, size_t i);
int64_t gguf_get_n_tensors(const struct gguf_context *ctx);
int64_t gguf_find_tensor(const struct gguf_context *ctx, const char *name);
size_t gguf_get_tensor_offset(const struct gguf_context *ctx, int64_t tensor_id);
const char *gguf_get_tensor_name(const struct gguf_context *ctx, int64_t tensor_id);
const int64_t *gguf_get_tensor_ne(const struct gguf_context *ctx, int64_t tensor_id);
enum ggml_type gguf_get_tensor_type(const struct gguf_context *ctx, int64_t tensor_id);
size_t gguf_get_tensor_size(const struct gguf_context *ctx, int64_t tensor_id);
int64_t gguf_remove_key(struct gguf_context *ctx, const char *key);
void gguf_set_val_u8(struct gguf_context *ctx, const char *key, uint8_t val);
void gguf_set_val_i8(struct gguf_context *ctx, const char *key, int8_t val);
void gguf_set_val_u16(struct gguf_context *ctx, const char *key, uint16_t val);
void gguf_set_val_i16(struct gguf_context *ctx, const char *key, int16_t val);
void gguf_set_val_u32(struct gguf_context *ctx, const char *key, uint32_t val);
void gguf_set_val_i32(struct gguf_context *ctx, const char *key, int32_t val);
void gguf_set_val_f32(struct gguf_context *ctx, const char *key, float val);
void gguf_set_val_u64(struct gguf_context *ctx, const char *key, uint64_t val);
void gguf_set_val_i64(struct gguf_context *ctx, const char *key, int64_t val);
void gguf_set_val_f64(struct gguf_context *ctx, const char *key, double val);
void gguf_set_val_bool(struct gguf_context *ctx, const char *key, bool val);
void gguf_set_val_str(struct gguf_context *ctx, const char *key, const char *val);
void gguf_set_arr_data(struct gguf_context *ctx, const char *key, enum gguf_type type, const void *data, size_t n);
void gguf_set_arr_str(struct gguf_context *ctx, const char *key, const char **data, size_t n);
void gguf_set_kv(struct gguf_context *ctx, const struct gguf_context *src);
void gguf_add_tensor(struct gguf_context *ctx, const struct ggml_tensor *tensor);
void gguf_set_tensor_type(struct gguf_context *ctx, const char *name, enum ggml_type type);
void gguf_set_tensor_data(struct gguf_context *ctx, const char *name, const void *data);
bool gguf_write_to_file_ptr(const struct gguf_context *ctx, FILE *file, bool only_meta);
bool gguf_write_to_file(const struct gguf_context *ctx, const char *fname, bool only_meta);
size_t gguf_get_meta_size(const struct gguf_context *ctx);
void gguf_get_meta_data(const struct gguf_context *ctx, void *data);
struct llama_vocab;
struct llama_model;
struct llama_context;
struct llama_sampler;
typedef struct llama_memory_i *llama_memory_t;
typedef int32_t llama_pos;
typedef int32_t llama_token;
typedef int32_t llama_seq_id;
enum llama_vocab_type {
  LLAMA_VOCAB_TYPE_NONE = 0,
  LLAMA_VOCAB_TYPE_SPM = 1,
  LLAMA_VOCAB_TYPE_BPE = 2,
  LLAMA_VOCAB_TYPE_WPM = 3,
  LLAMA_VOCAB_TYPE_UGM = 4,
  LLAMA_VOCAB_TYPE_RWKV = 5,
  LLAMA_VOCAB_TYPE_PLAMO2 = 6,
  LLAMA_VOCAB_TYPE_TEST = 7,
  LLAMA_VOCAB_TYPE_PLAMO3 = 8
};
enum llama_rope_type {
  LLAMA_ROPE_TYPE_NONE = -1,
  LLAMA_ROPE_TYPE_NORM = 0,
  LLAMA_ROPE_TYPE_NEOX = 2,
  LLAMA_ROPE_TYPE_MROPE = 8,
  LLAMA_ROPE_TYPE_IMROPE = 40,
  LLAMA_ROPE_TYPE_VISION = 24
};
enum llama_token_type {
  LLAMA_TOKEN_TYPE_UNDEFINED = 0,
  LLAMA_TOKEN_TYPE_NORMAL = 1,
  LLAMA_TOKEN_TYPE_UNKNOWN = 2,
  LLAMA_TOKEN_TYPE_CONTROL = 3,
  LLAMA_TOKEN_TYPE_USER_DEFINED = 4,
  LLAMA_TOKEN_TYPE_UNUSED = 5,
  LLAMA_TOKEN_TYPE_BYTE = 6
};
enum llama_token_attr {
  LLAMA_TOKEN_ATTR_UNDEFINED = 0,
  LLAMA_TOKEN_ATTR_UNKNOWN = 1 << 0,
  LLAMA_TOKEN_ATTR_UNUSED = 1 << 1,
  LLAMA_TOKEN_ATTR_NORMAL = 1 << 2,
  LLAMA_TOKEN_ATTR_CONTROL = 1 << 3,
  LLAMA_TOKEN_ATTR_USER_DEFINED = 1 << 4,
  LLAMA_TOKEN_ATTR_BYTE = 1 << 5,
  LLAMA_TOKEN_ATTR_NORMALIZED = 1 << 6,
  LLAMA_TOKEN_ATTR_LSTRIP = 1 << 7,
  LLAMA_TOKEN_ATTR_RSTRIP = 1 << 8,
  LLAMA_TOKEN_ATTR_SINGLE_WORD = 1 << 9
};
enum llama_ftype {
  LLAMA_FTYPE_ALL_F32 = 0,
  LLAMA_FTYPE_MOSTLY_F16 = 1,
  LLAMA_FTYPE_MOSTLY_Q4_0 = 2,
  LLAMA_FTYPE_MOSTLY_Q4_1 = 3,
  LLAMA_FTYPE_MOSTLY_Q8_0 = 7,
  LLAMA_FTYPE_MOSTLY_Q5_0 = 8,
  LLAMA_FTYPE_MOSTLY_Q5_1 = 9,
  LLAMA_FTYPE_MOSTLY_Q2_K = 10,
  LLAMA_FTYPE_MOSTLY_Q3_K_S = 11,
  LLAMA_FTYPE_MOSTLY_Q3_K_M = 12,
  LLAMA_FTYPE_MOSTLY_Q3_K_L = 13,
  LLAMA_FTYPE_MOSTLY_Q4_K_S = 14,
  LLAMA_FTYPE_MOSTLY_Q4_K_M = 15,
  LLAMA_FTYPE_MOSTLY_Q5_K_S = 16,
  LLAMA_FTYPE_MOSTLY_Q5_K_M = 17,
  LLAMA_FTYPE_MOSTLY_Q6_K = 18,
  LLAMA_FTYPE_MOSTLY_IQ2_XXS = 19,
  LLAMA_FTYPE_MOSTLY_IQ2_XS = 20,
  LLAMA_FTYPE_MOSTLY_Q2_K_S = 21,
  LLAMA_FTYPE_MOSTLY_IQ3_XS = 22,
  LLAMA_FTYPE_MOSTLY_IQ3_XXS = 23,
  LLAMA_FTYPE_MOSTLY_IQ1_S = 24,
  LLAMA_FTYPE_MOSTLY_IQ4_NL = 25,
  LLAMA_FTYPE_MOSTLY_IQ3_S = 26,
  LLAMA_FTYPE_MOSTLY_IQ3_M = 27,
  LLAMA_FTYPE_MOSTLY_IQ2_S = 28,
  LLAMA_FTYPE_MOSTLY_IQ2_M = 29,
  LLAMA_FTYPE_MOSTLY_IQ4_XS = 30,
  LLAMA_FTYPE_MOSTLY_IQ1_M = 31,
  LLAMA_FTYPE_MOSTLY_BF16 = 32,
  LLAMA_FTYPE_MOSTLY_TQ1_0 = 36,
  LLAMA_FTYPE_MOSTLY_TQ2_0 = 37,
  LLAMA_FTYPE_MOSTLY_MXFP4_MOE = 38,
  LLAMA_FTYPE_MOSTLY_NVFP4 = 39,
  LLAMA_FTYPE_MOSTLY_Q1_0 = 40,
  LLAMA_FTYPE_MOSTLY_Q2_0 = 41,
  LLAMA_FTYPE_MOSTLY_F8_E4M3 = 42,
  LLAMA_FTYPE_GUESSED = 1024
};
const char *llama_ftype_name(enum llama_ftype ftype);
enum llama_rope_scaling_type {
  LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED = -1,
  LLAMA_ROPE_SCALING_TYPE_NONE = 0,
  LLAMA_ROPE_SCALING_TYPE_LINEAR = 1,
  LLAMA_ROPE_SCALING_TYPE_YARN = 2,
  LLAMA_ROPE_SCALING_TYPE_LONGROPE = 3,
  LLAMA_ROPE_SCALING_TYPE_MAX_VALUE = LLAMA_ROPE_SCALING_TYPE_LONGROPE
};
enum llama_pooling_type {
  LLAMA_POOLING_TYPE_UNSPECIFIED = -1,
  LLAMA_POOLING_TYPE_NONE = 0,
  LLAMA_POOLING_TYPE_MEAN = 1,
  LLAMA_POOLING_TYPE_CLS = 2,
  LLAMA_POOLING_TYPE_LAST = 3,
  LLAMA_POOLING_TYPE_RANK = 4
};
enum llama_attention_type {
  LLAMA_ATTENTION_TYPE_UNSPECIFIED = -1,
  LLAMA_ATTENTION_TYPE_CAUSAL = 0,
  LLAMA_ATTENTION_TYPE_NON_CAUSAL = 1
};
enum llama_flash_attn_type {
  LLAMA_FLASH_ATTN_TYPE_AUTO = -1,
  LLAMA_FLASH_ATTN_TYPE_DISABLED = 0,
  LLAMA_FLASH_ATTN_TYPE_ENABLED = 1
};
const char *llama_flash_attn_type_name(enum llama_flash_attn_type flash_attn_type);
enum llama_split_mode {
  LLAMA_SPLIT_MODE_NONE = 0,
  LLAMA_SPLIT_MODE_LAYER = 1,
  LLAMA_SPLIT_MODE_ROW = 2,
  LLAMA_SPLIT_MODE_TENSOR = 3
};
enum llama_load_mode {
  LLAMA_LOAD_MODE_AUTO = -1,
  LLAMA_LOAD_MODE_NONE = 0,
  LLAMA_LOAD_MODE_MMAP = 1,
  LLAMA_LOAD_MODE_MLOCK = 2,
  LLAMA_LOAD_MODE_MMAP_MLOCK = 3,
  LLAMA_LOAD_MODE_DIRECT_IO = 4
};
const char *llama_load_mode_name(enum llama_load_mode load_mode);
enum llama_load_mode llama_load_mode_from_str(const char *str);
enum llama_lazy_mode {
  LLAMA_LAZY_MODE_OFF = 0,
  LLAMA_LAZY_MODE_AUTO = 1,
  LLAMA_LAZY_MODE_ON = 2
};
enum llama_context_type {
  LLAMA_CONTEXT_TYPE_DEFAULT = 0,
  LLAMA_CONTEXT_TYPE_MTP = 1
};
enum llama_dflash_variant {
  LLAMA_DFLASH_VARIANT_NONE = -1,
  LLAMA_DFLASH_VARIANT_DFLASH = 0,
  LLAMA_DFLASH_VARIANT_DFLASH2 = 1,
  LLAMA_DFLASH_VARIANT_DSPARK = 2,
  LLAMA_DFLASH_VARIANT_LILICORR = 3
};
typedef struct llama_token_data {
  llama_token id;
  float logit;
  float p;
} llama_token_data;
typedef struct llama_token_data_array {
  llama_token_data *data;
  size_t size;
  int64_t selected;
  bool sorted;
} llama_token_data_array;
typedef bool (*llama_progress_callback)(float progress, void *user_data);
typedef struct llama_batch {
  int32_t n_tokens;
  llama_token *token;
  float *embd;
  llama_pos *pos;
  int32_t *n_seq_id;
  llama_seq_id **seq_id;
  int8_t *logits;
} llama_batch;
enum llama_model_kv_override_type {
  LLAMA_KV_OVERRIDE_TYPE_INT,
  LLAMA_KV_OVERRIDE_TYPE_FLOAT,
  LLAMA_KV_OVERRIDE_TYPE_BOOL,
  LLAMA_KV_OVERRIDE_TYPE_STR
};
enum llama_model_meta_key {
  LLAMA_MODEL_META_KEY_SAMPLING_SEQUENCE,
  LLAMA_MODEL_META_KEY_SAMPLING_TOP_K,
  LLAMA_MODEL_META_KEY_SAMPLING_TOP_P,
  LLAMA_MODEL_META_KEY_SAMPLING_MIN_P,
  LLAMA_MODEL_META_KEY_SAMPLING_XTC_PROBABILITY,
  LLAMA_MODEL_META_KEY_SAMPLING_XTC_THRESHOLD,
  LLAMA_MODEL_META_KEY_SAMPLING_TEMP,
  LLAMA_MODEL_META_KEY_SAMPLING_PENALTY_LAST_N,
  LLAMA_MODEL_META_KEY_SAMPLING_PENALTY_REPEAT,
  LLAMA_MODEL_META_KEY_SAMPLING_MIROSTAT,
  LLAMA_MODEL_META_KEY_SAMPLING_MIROSTAT_TAU,
  LLAMA_MODEL_META_KEY_SAMPLING_MIROSTAT_ETA
};
enum llama_process_type {
  LLAMA_PROCESS_TYPE_ENCODE,
  LLAMA_PROCESS_TYPE_DECODE
};
struct llama_model_kv_override {
  enum llama_model_kv_override_type tag;
  char key[128];
  union {
    int64_t val_i64;
    double val_f64;
    bool val_bool;
    char val_str[128];
  };
};
struct llama_model_tensor_buft_override {
  const char *pattern;
  ggml_backend_buffer_type_t buft;
};
struct llama_model_params {
  ggml_backend_dev_t *devices;
  const struct llama_model_tensor_buft_override *tensor_buft_overrides;
  int32_t n_gpu_layers;
  enum llama_split_mode split_mode;
  enum llama_load_mode load_mode;
  enum llama_lazy_mode lazy_mode;
  int32_t main_gpu;
  const float *tensor_split;
  llama_progress_callback progress_callback;
  void *progress_callback_user_data;
  const struct llama_model_kv_override *kv_overrides;
  bool vocab_only;
  bool check_tensors;
  bool use_extra_bufts;
  bool no_host;
  bool no_alloc;
  bool load_mtp;
};
struct llama_sampler_seq_config {
  llama_seq_id seq_id;
  struct llama_sampler *sampler;
};
struct llama_context_params {
  uint32_t n_ctx;
  uint32_t n_batch;
  uint32_t n_ubatch;
  uint32_t n_seq_max;
  uint32_t n_rs_seq;
  uint32_t n_outputs_max;
  uint32_t n_outputs_max_per_seq;
  int32_t n_threads;
  int32_t n_threads_batch;
  enum llama_context_type ctx_type;
  enum llama_rope_scaling_type rope_scaling_type;
  enum llama_pooling_type pooling_type;
  enum llama_attention_type attention_type;
  enum llama_flash_attn_type flash_attn_type;
  float rope_freq_base;
  float rope_freq_scale;
  float yarn_ext_factor;
  float yarn_attn_factor;
  float yarn_beta_fast;
  float yarn_beta_slow;
  uint32_t yarn_orig_ctx;
  ggml_backend_sched_eval_callback cb_eval;
  void *cb_eval_user_data;
  enum ggml_type type_k;
  enum ggml_type type_v;
  size_t moe_cache_size;
  float moe_cache_cpu_share;
  ggml_abort_callback abort_callback;
  void *abort_callback_data;
  bool embeddings;
  bool offload_kqv;
  bool no_perf;
  bool op_offload;
  bool swa_full;
  bool kv_unified;
  struct llama_sampler_seq_config *samplers;
  size_t n_samplers;
  struct llama_context *ctx_other;
};
struct llama_model_tensor_override {
  const char *pattern;
  enum ggml_type type;
};
struct llama_model_imatrix_data {
  const char *name;
  const float *data;
  size_t size;
};
typedef struct llama_model_quantize_params {
  int32_t nthread;
  enum llama_ftype ftype;
  enum ggml_type output_tensor_type;
  enum ggml_type token_embedding_type;
  bool allow_requantize;
  bool quantize_output_tensor;
  bool only_copy;
  bool pure;
  bool keep_split;
  bool dry_run;
  const struct llama_model_imatrix_data *imatrix;
  const struct llama_model_kv_override *kv_overrides;
  const struct llama_model_tensor_override *tt_overrides;
  const int32_t *prune_layers;
  size_t max_buf_size;
} llama_model_quantize_params;
typedef struct llama_logit_bias {
  llama_token token;
  float bias;
} llama_logit_bias;
typedef struct llama_sampler_chain_params {
  bool no_perf;
} llama_sampler_chain_params;
typedef struct llama_chat_message {
  const char *role;
  const char *content;
} llama_chat_message;
struct llama_adapter_lora;
const char *llama_version(void);
struct llama_model_params llama_model_default_params(void);
struct llama_context_params llama_context_default_params(void);
struct llama_sampler_chain_params llama_sampler_chain_default_params(void);
struct llama_model_quantize_params llama_model_quantize_default_params(void);
void llama_backend_init(void);
void llama_backend_free(void);
void llama_numa_init(enum ggml_numa_strategy numa);
void llama_attach_threadpool(struct llama_context *ctx, ggml_threadpool_t threadpool, ggml_threadpool_t threadpool_batch);
void llama_detach_threadpool(struct llama_context *ctx);
typedef void (*llama_model_set_tensor_data_t)(struct ggml_tensor *tensor, void *userdata);
struct llama_model *llama_model_init_from_user(struct gguf_context *metadata, llama_model_set_tensor_data_t set_tensor_data, void *set_tensor_data_ud, struct llama_model_params params);
struct llama_model *llama_model_load_from_file(const char *path_model, struct llama_model_params params);
struct llama_model *llama_model_load_from_file_ptr(FILE *file, struct llama_model_params params);
struct llama_model *llama_model_load_from_splits(const char **paths, size_t n_paths, struct llama_model_params params);
void llama_model_save_to_file(const struct llama_model *model, const char *path_model);
void llama_model_free(struct llama_model *model);
struct llama_context *llama_init_from_model(struct llama_model *model, struct llama_context_params params);
void llama_free(struct llama_context *ctx);
int64_t llama_time_us(void);
size_t llama_max_devices(void);
size_t llama_max_parallel_sequences(void);
size_t llama_max_tensor_buft_overrides(void);
bool llama_supports_mmap(void);
bool llama_supports_mlock(void);
bool llama_supports_gpu_offload(void);
bool llama_supports_rpc(void);
uint32_t llama_n_ctx(const struct llama_context *ctx);
uint32_t llama_n_ctx_seq(const struct llama_context *ctx);
uint32_t llama_n_batch(const struct llama_context *ctx);
uint32_t llama_n_ubatch(const struct llama_context *ctx);
uint32_t llama_n_seq_max(const struct llama_context *ctx);
uint32_t llama_n_rs_seq(const struct llama_context *ctx);
const struct llama_model *llama_get_model(const struct llama_context *ctx);
llama_memory_t llama_get_memory(const struct llama_context *ctx);
enum llama_pooling_type llama_pooling_type(const struct llama_context *ctx);
const struct llama_vocab *llama_model_get_vocab(const struct llama_model *model);
enum llama_rope_type llama_model_rope_type(const struct llama_model *model);
int32_t llama_model_n_ctx_train(const struct llama_model *model);
int32_t llama_model_n_embd(const struct llama_model *model);
int32_t llama_model_n_embd_inp(const struct llama_model *model);
int32_t llama_model_n_embd_out(const struct llama_model *model);
int32_t llama_model_n_layer(const struct llama_model *model);
int32_t llama_model_n_layer_nextn(const struct llama_model *model);
int32_t llama_model_n_head(const struct llama_model *model);
int32_t llama_model_n_head_kv(const struct llama_model *model);
int32_t llama_model_n_swa(const struct llama_model *model);
float llama_model_rope_freq_scale_train(const struct llama_model *model);
uint32_t llama_model_n_cls_out(const struct llama_model *model);
const char *llama_model_cls_label(const struct llama_model *model, uint32_t i);
enum llama_vocab_type llama_vocab_type(const struct llama_vocab *vocab);
int32_t llama_vocab_n_tokens(const struct llama_vocab *vocab);
int32_t llama_model_meta_val_str(const struct llama_model *model, const char *key, char *buf, size_t buf_size);
int32_t llama_model_meta_count(const struct llama_model *model);
const char *llama_model_meta_key_str(enum llama_model_meta_key key);
int32_t llama_model_meta_key_by_index(const struct llama_model *model, int32_t i, char *buf, size_t buf_size);
int32_t llama_model_meta_val_str_by_index(const struct llama_model *model, int32_t i, char *buf, size_t buf_size);
int32_t llama_model_meta_arr_n(const struct llama_model *model, const char *key);
const char *llama_model_meta_arr_str(const struct llama_model *model, const char *key, int32_t i);
int32_t llama_model_desc(const struct llama_model *model, char *buf, size_t buf_size);
enum llama_ftype llama_model_ftype(const struct llama_model *model);
uint64_t llama_model_size(const struct llama_model *model);
const char *llama_model_chat_template(const struct llama_model *model, const char *name);
uint64_t llama_model_n_params(const struct llama_model *model);
bool llama_model_has_encoder(const struct llama_model *model);
bool llama_model_has_decoder(const struct llama_model *model);
llama_token llama_model_decoder_start_token(const struct llama_model *model);
bool llama_model_is_recurrent(const struct llama_model *model);
bool llama_model_is_hybrid(const struct llama_model *model);
bool llama_model_is_diffusion(const struct llama_model *model);
uint32_t llama_model_quantize(const char *fname_inp, const char *fname_out, const llama_model_quantize_params *params);
enum llama_dflash_variant llama_model_dflash_variant(const struct llama_model *model);
int32_t llama_model_dflash_selector_top_k(const struct llama_model *model);
const int32_t *llama_model_target_layer_ids(const struct llama_model *model);
uint32_t llama_model_target_layer_ids_n(const struct llama_model *model);
struct llama_adapter_lora *llama_adapter_lora_init(struct llama_model *model, const char *path_lora);
struct llama_adapter_lora *llama_adapter_lora_init_from_file_ptr(struct llama_model *model, FILE *file);
int32_t llama_adapter_meta_val_str(const struct llama_adapter_lora *adapter, const char *key, char *buf, size_t buf_size);
int32_t llama_adapter_meta_count(const struct llama_adapter_lora *adapter);
int32_t llama_adapter_meta_key_by_index(const struct llama_adapter_lora *adapter, int32_t i, char *buf, size_t buf_size);
int32_t llama_adapter_meta_val_str_by_index(const struct llama_adapter_lora *adapter, int32_t i, char *buf, size_t buf_size);
void llama_adapter_lora_free(struct llama_adapter_lora *adapter);
uint64_t llama_adapter_get_alora_n_invocation_tokens(const struct llama_adapter_lora *adapter);
const llama_token *llama_adapter_get_alora_invocation_tokens(const struct llama_adapter_lora *adapter);
int32_t llama_set_adapters_lora(struct llama_context *ctx, struct llama_adapter_lora **adapters, size_t n_adapters, float *scales);
int32_t llama_set_adapter_cvec(struct llama_context *ctx, const float *data, size_t len, int32_t n_embd, int32_t il_start, int32_t il_end);
void llama_memory_clear(llama_memory_t mem, bool data);
bool llama_memory_seq_rm(llama_memory_t mem, llama_seq_id seq_id, llama_pos p0, llama_pos p1);
void llama_memory_seq_cp(llama_memory_t mem, llama_seq_id seq_id_src, llama_seq_id seq_id_dst, llama_pos p0, llama_pos p1);
void llama_memory_seq_keep(llama_memory_t mem, llama_seq_id seq_id);
void llama_memory_seq_add(llama_memory_t mem, llama_seq_id seq_id, llama_pos p0, llama_pos p1, llama_pos delta);
void llama_memory_seq_div(llama_memory_t mem, llama_seq_id seq_id, llama_pos p0, llama_pos p1, int d);
llama_pos llama_memory_seq_pos_min(llama_memory_t mem, llama_seq_id seq_id);
llama_pos llama_memory_seq_pos_max(llama_memory_t mem, llama_seq_id seq_id);
bool llama_memory_can_shift(llama_memory_t mem);
size_t llama_state_get_size(struct llama_context *ctx);
size_t llama_state_get_data(struct llama_context *ctx, uint8_t *dst, size_t size);
size_t llama_state_set_data(struct llama_context *ctx, const uint8_t *src, size_t size);
bool llama_state_load_file(struct llama_context *ctx, const char *path_session, llama_token *tokens_out, size_t n_token_capacity, size_t *n_token_count_out);
bool llama_state_save_file(struct llama_context *ctx, const char *path_session, const llama_token *tokens, size_t n_token_count);
size_t llama_state_seq_get_size(struct llama_context *ctx, llama_seq_id seq_id);
size_t llama_state_seq_get_data(struct llama_context *ctx, uint8_t *dst, size_t size, llama_seq_id seq_id);
size_t llama_state_seq_set_data(struct llama_context *ctx, const uint8_t *src, size_t size, llama_seq_id dest_seq_id);
size_t llama_state_seq_save_file(struct llama_context *ctx, const char *filepath, llama_seq_id seq_id, const llama_token *tokens, size_t n_token_count);
size_t llama_state_seq_load_file(struct llama_context *ctx, const char *filepath, llama_seq_id dest_seq_id, llama_token *tokens_out, size_t n_token_capacity, size_t *n_token_count_out);
typedef uint32_t llama_state_seq_flags;
size_t llama_state_seq_get_size_ext(struct llama_context *ctx, llama_seq_id seq_id, llama_state_seq_flags flags);
size_t llama_state_seq_get_data_ext(struct llama_context *ctx, uint8_t *dst, size_t size, llama_seq_id seq_id, llama_state_seq_flags flags);
size_t llama_state_seq_set_data_ext(struct llama_context *ctx, const uint8_t *src, size_t size, llama_seq_id dest_seq_id, llama_state_seq_flags flags);
struct llama_batch llama_batch_get_one(llama_token *tokens, int32_t n_tokens);
struct llama_batch llama_batch_init(int32_t n_tokens, int32_t embd, int32_t n_seq_max);
void llama_batch_free(struct llama_batch batch);
int32_t llama_encode(struct llama_context *ctx, struct llama_batch batch);
int32_t llama_decode(struct llama_context *ctx, struct llama_batch batch);
struct llama_batch_ext;
struct llama_embd {
  const float *data;
  size_t n_rows;
  size_t n_embd;
};
struct llama_batch_ext *llama_batch_ext_init(struct llama_context *ctx);
void llama_batch_ext_free(struct llama_batch_ext *batch);
void llama_batch_ext_clear(struct llama_batch_ext *batch);
int32_t llama_batch_ext_add(struct llama_batch_ext *batch, llama_seq_id seq_id);
int32_t llama_batch_ext_add_token(struct llama_batch_ext *batch, llama_seq_id seq_id, llama_token id);
int32_t llama_batch_ext_add_embd(struct llama_batch_ext *batch, llama_seq_id seq_id, struct llama_embd embd);
bool llama_batch_ext_add_seq(struct llama_batch_ext *batch, int32_t idx, llama_seq_id seq_id);
bool llama_batch_ext_set_embd_token(struct llama_batch_ext *batch, int32_t idx, struct llama_embd embd);
bool llama_batch_ext_set_embd_state(struct llama_batch_ext *batch, int32_t idx, struct llama_embd embd);
int32_t llama_batch_ext_add_embd_row(struct llama_batch_ext *batch, llama_seq_id seq_id, int32_t row);
bool llama_batch_ext_set_embd_state_row(struct llama_batch_ext *batch, int32_t idx, int32_t row);
bool llama_batch_ext_set_output_embd(struct llama_batch_ext *batch, int32_t idx, bool value);
bool llama_batch_ext_set_output_logits(struct llama_batch_ext *batch, int32_t idx, bool value);
bool llama_batch_ext_set_pos(struct llama_batch_ext *batch, int32_t idx, const llama_pos *pos);
int32_t llama_process(struct llama_context *ctx, enum llama_process_type type, struct llama_batch_ext *batch);
void llama_set_n_threads(struct llama_context *ctx, int32_t n_threads, int32_t n_threads_batch);
int32_t llama_n_threads(struct llama_context *ctx);
int32_t llama_n_threads_batch(struct llama_context *ctx);
void llama_set_embeddings(struct llama_context *ctx, bool embeddings);
void llama_set_causal_attn(struct llama_context *ctx, bool causal_attn);
bool llama_get_causal_attn(const struct llama_context *ctx);
void llama_set_abort_callback(struct llama_context *ctx, ggml_abort_callback abort_callback, void *abort_callback_data);
void llama_synchronize(struct llama_context *ctx);
float *llama_get_logits(struct llama_context *ctx);
float *llama_get_logits_ith(struct llama_context *ctx, int32_t i);
float *llama_get_embeddings(struct llama_context *ctx);
float *llama_get_embeddings_ith(struct llama_context *ctx, int32_t i);
float *llama_get_embeddings_seq(struct llama_context *ctx, llama_seq_id seq_id);
void llama_set_embeddings_nextn(struct llama_context *ctx, bool value, bool masked);
void llama_set_nextn_layer_offset(struct llama_context *ctx, int32_t offset);
float *llama_get_embeddings_nextn(struct llama_context *ctx);
float *llama_get_embeddings_nextn_ith(struct llama_context *ctx, int32_t i);
void llama_set_embeddings_layer_inp(struct llama_context *ctx, uint32_t lid, bool value);
float *llama_get_embeddings_layer_inp(struct llama_context *ctx, uint32_t lid);
void llama_set_embeddings_layer_inp_dev(struct llama_context *ctx, bool value);
bool llama_supports_embd_row(const struct llama_context *ctx);
bool llama_set_embeddings_nextn_dev(struct llama_context *ctx, bool value);
bool llama_get_embeddings_nextn_rows(struct llama_context *ctx, int64_t row0, int64_t n_rows, float *out);
bool llama_set_embeddings_nextn_rows(struct llama_context *ctx, int64_t row0, int64_t n_rows, const float *data);
bool llama_set_ctx_state_src(struct llama_context *ctx, struct llama_context *ctx_src);
struct llama_context *llama_get_ctx_other(struct llama_context *ctx);
llama_token llama_get_sampled_token_ith(struct llama_context *ctx, int32_t i);
float *llama_get_sampled_probs_ith(struct llama_context *ctx, int32_t i);
uint32_t llama_get_sampled_probs_count_ith(struct llama_context *ctx, int32_t i);
float *llama_get_sampled_logits_ith(struct llama_context *ctx, int32_t i);
uint32_t llama_get_sampled_logits_count_ith(struct llama_context *ctx, int32_t i);
llama_token *llama_get_sampled_candidates_ith(struct llama_context *ctx, int32_t i);
uint32_t llama_get_sampled_candidates_count_ith(struct llama_context *ctx, int32_t i);
const char *llama_vocab_get_text(const struct llama_vocab *vocab, llama_token token);
float llama_vocab_get_score(const struct llama_vocab *vocab, llama_token token);
enum llama_token_attr llama_vocab_get_attr(const struct llama_vocab *vocab, llama_token token);
bool llama_vocab_is_eog(const struct llama_vocab *vocab, llama_token token);
bool llama_vocab_is_control(const struct llama_vocab *vocab, llama_token token);
llama_token llama_vocab_bos(const struct llama_vocab *vocab);
llama_token llama_vocab_eos(const struct llama_vocab *vocab);
llama_token llama_vocab_eot(const struct llama_vocab *vocab);
llama_token llama_vocab_sep(const struct llama_vocab *vocab);
llama_token llama_vocab_nl(const struct llama_vocab *vocab);
llama_token llama_vocab_pad(const struct llama_vocab *vocab);
llama_token llama_vocab_mask(const struct llama_vocab *vocab);
bool llama_vocab_get_add_bos(const struct llama_vocab *vocab);
bool llama_vocab_get_add_eos(const struct llama_vocab *vocab);
bool llama_vocab_get_add_sep(const struct llama_vocab *vocab);
const llama_token *llama_vocab_get_suppress_tokens(const struct llama_vocab *vocab, int32_t *n_suppress_tokens);
llama_token llama_vocab_fim_pre(const struct llama_vocab *vocab);
llama_token llama_vocab_fim_suf(const struct llama_vocab *vocab);
llama_token llama_vocab_fim_mid(const struct llama_vocab *vocab);
llama_token llama_vocab_fim_pad(const struct llama_vocab *vocab);
llama_token llama_vocab_fim_rep(const struct llama_vocab *vocab);
llama_token llama_vocab_fim_sep(const struct llama_vocab *vocab);
int32_t llama_tokenize(const struct llama_vocab *vocab, const char *text, int32_t text_len, llama_token *tokens, int32_t n_tokens_max, bool add_special, bool parse_special);
int32_t llama_token_to_piece(const struct llama_vocab *vocab, llama_token token, char *buf, int32_t length, int32_t lstrip, bool special);
int32_t llama_detokenize(const struct llama_vocab *vocab, const llama_token *tokens, int32_t n_tokens, char *text, int32_t text_len_max, bool remove_special, bool unparse_special);
int32_t llama_chat_apply_template(const char *tmpl, const struct llama_chat_message *chat, size_t n_msg, bool add_ass, char *buf, int32_t length);
int32_t llama_chat_builtin_templates(const char **output, size_t len);
typedef void *llama_sampler_context_t;
struct llama_sampler_data {
  struct ggml_tensor *logits;
  struct ggml_tensor *probs;
  struct ggml_tensor *sampled;
  struct ggml_tensor *candidates;
};
struct llama_sampler_i {
  const char *(*name)(const struct llama_sampler *smpl);
  void (*accept)(struct llama_sampler *smpl, llama_token token);
  void (*apply)(struct llama_sampler *smpl, llama_token_data_array *cur_p);
  void (*reset)(struct llama_sampler *smpl);
  struct llama_sampler *(*clone)(const struct llama_sampler *smpl);
  void (*free)(struct llama_sampler *smpl);
  bool (*backend_init)(struct llama_sampler *smpl, ggml_backend_buffer_type_t buft, uint32_t n_outputs_max_per_seq);
  void (*backend_accept)(struct llama_sampler *smpl, struct ggml_context *ctx, struct ggml_cgraph *gf, struct ggml_tensor *selected_token);
  void (*backend_apply)(struct llama_sampler *smpl, struct ggml_context *ctx, struct ggml_cgraph *gf, struct llama_sampler_data *data);
  void (*backend_set_input)(struct llama_sampler *smpl);
  void (*backend_reset)(struct llama_sampler *smpl);
  void (*copy_state)(const struct llama_sampler *src, struct llama_sampler *dst);
};
struct llama_sampler {
  struct llama_sampler_i *iface;
  llama_sampler_context_t ctx;
};
bool llama_set_sampler(struct llama_context *ctx, llama_seq_id seq_id, struct llama_sampler *smpl);
struct llama_sampler *llama_sampler_init(struct llama_sampler_i *iface, llama_sampler_context_t ctx);
const char *llama_sampler_name(const struct llama_sampler *smpl);
void llama_sampler_accept(struct llama_sampler *smpl, llama_token token);
void llama_sampler_apply(struct llama_sampler *smpl, llama_token_data_array *cur_p);
void llama_sampler_reset(struct llama_sampler *smpl);
struct llama_sampler *llama_sampler_clone(const struct llama_sampler *smpl);
void llama_sampler_copy(const struct llama_sampler *src, struct llama_sampler *dst);
void llama_sampler_free(struct llama_sampler *smpl);
struct llama_sampler *llama_sampler_chain_init(struct llama_sampler_chain_params params);
void llama_sampler_chain_add(struct llama_sampler *chain, struct llama_sampler *smpl);
struct llama_sampler *llama_sampler_chain_get(struct llama_sampler *chain, int32_t i);
int32_t llama_sampler_chain_n(const struct llama_sampler *chain);
struct llama_sampler *llama_sampler_chain_remove(struct llama_sampler *chain, int32_t i);
struct llama_sampler *llama_sampler_init_greedy(void);
struct llama_sampler *llama_sampler_init_dist(uint32_t seed);
struct llama_sampler *llama_sampler_init_top_k(int32_t k);
struct llama_sampler *llama_sampler_init_top_p(float p, size_t min_keep);
struct llama_sampler *llama_sampler_init_min_p(float p, size_t min_keep);
struct llama_sampler *llama_sampler_init_typical(float p, size_t min_keep);
struct llama_sampler *llama_sampler_init_temp(float t);
struct llama_sampler *llama_sampler_init_temp_ext(float t, float delta, float exponent);
struct llama_sampler *llama_sampler_init_xtc(float p, float t, size_t min_keep, uint32_t seed);
struct llama_sampler *llama_sampler_init_top_n_sigma(float n);
struct llama_sampler *llama_sampler_init_mirostat(int32_t n_vocab, uint32_t seed, float tau, float eta, int32_t m);
struct llama_sampler *llama_sampler_init_mirostat_v2(uint32_t seed, float tau, float eta);
struct llama_sampler *llama_sampler_init_grammar(const struct llama_vocab *vocab, const char *grammar_str, const char *grammar_root);
struct llama_sampler *llama_sampler_init_grammar_lazy_patterns(const struct llama_vocab *vocab, const char *grammar_str, const char *grammar_root, const char **trigger_patterns, size_t num_trigger_patterns, const llama_token *trigger_tokens, size_t num_trigger_tokens);
struct llama_sampler *llama_sampler_init_penalties(int32_t n_vocab, int32_t penalty_last_n, float penalty_repeat, float penalty_freq, float penalty_present);
struct llama_sampler *llama_sampler_init_dry(const struct llama_vocab *vocab, float dry_multiplier, float dry_base, int32_t dry_allowed_length, int32_t dry_penalty_last_n, const char **seq_breakers, size_t num_breakers);
struct llama_sampler *llama_sampler_init_adaptive_p(float target, float decay, uint32_t seed);
struct llama_sampler *llama_sampler_init_logit_bias(int32_t n_vocab, int32_t n_logit_bias, const llama_logit_bias *logit_bias);
struct llama_sampler *llama_sampler_init_infill(const struct llama_vocab *vocab);
uint32_t llama_sampler_get_seed(const struct llama_sampler *smpl);
llama_token llama_sampler_sample(struct llama_sampler *smpl, struct llama_context *ctx, int32_t idx);
int32_t llama_split_path(char *split_path, size_t maxlen, const char *path_prefix, int32_t split_no, int32_t split_count);
int32_t llama_split_prefix(char *split_prefix, size_t maxlen, const char *split_path, int32_t split_no, int32_t split_count);
const char *llama_print_system_info(void);
void llama_log_get(ggml_log_callback *log_callback, void **user_data);
void llama_log_set(ggml_log_callback log_callback, void *user_data);
struct llama_perf_context_data {
  double t_start_ms;
  double t_load_ms;
  double t_p_eval_ms;
  double t_eval_ms;
  int32_t n_p_eval;
  int32_t n_eval;
  int32_t n_reused;
  int32_t n_reallocs_same;
  int32_t n_reallocs_diff;
};
struct llama_perf_sampler_data {
  double t_sample_ms;
  int32_t n_sample;
};
struct llama_perf_context_data llama_perf_context(const struct llama_context *ctx);
void llama_perf_context_print(const struct llama_context *ctx);
void llama_perf_context_reset(struct llama_context *ctx);
struct llama_perf_sampler_data llama_perf_sampler(const struct llama_sampler *chain);
void llama_perf_sampler_print(const struct llama_sampler *chain);
void llama_perf_sampler_reset(struct llama_sampler *chain);
typedef bool (*llama_opt_param_filter)(const struct ggml_tensor *tensor, void *userdata);
bool llama_opt_param_filter_all(const struct ggml_tensor *tensor, void *userdata);
struct llama_opt_params {
  uint32_t n_ctx_train;
  llama_opt_param_filter param_filter;
  void *param_filter_ud;
  ggml_opt_get_optimizer_params get_opt_pars;
  void *get_opt_pars_ud;
  enum ggml_opt_optimizer_type optimizer_type;
};
void llama_opt_init(struct llama_context *lctx, struct llama_model *model, struct llama_opt_params lopt_params);
void llama_opt_epoch(struct llama_context *lctx, ggml_opt_dataset_t dataset, ggml_opt_result_t result_train, ggml_opt_result_t result_eval, int64_t idata_split, ggml_opt_epoch_callback callback_train, ggml_opt_epoch_callback callback_eval);
enum mtmd_input_chunk_type {
  MTMD_INPUT_CHUNK_TYPE_TEXT,
  MTMD_INPUT_CHUNK_TYPE_IMAGE,
  MTMD_INPUT_CHUNK_TYPE_AUDIO,
  MTMD_INPUT_CHUNK_TYPE_COUNT
};
enum mtmd_video_template {
  MTMD_VIDEO_TEMPLATE_DEFAULT,
  MTMD_VIDEO_TEMPLATE_LFM3,
  MTMD_VIDEO_TEMPLATE_LFM3_OMNI,
  MTMD_VIDEO_TEMPLATE_QWEN3VL
};
struct mtmd_context;
struct mtmd_bitmap;
struct mtmd_image_tokens;
struct mtmd_input_chunk;
struct mtmd_input_chunks;
struct mtmd_batch;
struct mtmd_gen_state;
struct mtmd_input_text {
  const char *text;
  size_t text_len;
  bool add_special;
  bool parse_special;
};
struct mtmd_input_part {
  const struct mtmd_input_text *text;
  const struct mtmd_bitmap *bitmap;
};
typedef struct mtmd_context mtmd_context;
typedef struct mtmd_bitmap mtmd_bitmap;
typedef struct mtmd_image_tokens mtmd_image_tokens;
typedef struct mtmd_input_chunk mtmd_input_chunk;
typedef struct mtmd_input_chunks mtmd_input_chunks;
typedef struct mtmd_input_text mtmd_input_text;
typedef struct mtmd_input_part mtmd_input_part;
typedef struct mtmd_batch mtmd_batch;
typedef struct mtmd_gen_state mtmd_gen_state;
typedef bool (*mtmd_progress_callback)(float progress, void *user_data);
struct mtmd_context_params {
  bool use_gpu;
  ggml_backend_dev_t device;
  bool print_timings;
  int n_threads;
  const char *image_marker;
  const char *media_marker;
  enum llama_flash_attn_type flash_attn_type;
  bool warmup;
  int image_min_tokens;
  int image_max_tokens;
  ggml_backend_sched_eval_callback cb_eval;
  void *cb_eval_user_data;
  int32_t batch_max_tokens;
  mtmd_progress_callback progress_callback;
  void *progress_callback_user_data;
};
const char *mtmd_default_marker(void);
struct mtmd_context_params mtmd_context_params_default(void);
mtmd_context *mtmd_init_from_file(const char *mmproj_fname, const struct llama_model *text_model, const struct mtmd_context_params ctx_params);
void mtmd_free(mtmd_context *ctx);
bool mtmd_decode_use_non_causal(const mtmd_context *ctx, const mtmd_input_chunk *chunk);
bool mtmd_decode_use_mrope(const mtmd_context *ctx);
bool mtmd_support_vision(const mtmd_context *ctx);
bool mtmd_support_audio(const mtmd_context *ctx);
int mtmd_get_audio_sample_rate(const mtmd_context *ctx);
struct mtmd_video_config {
  enum mtmd_video_template tmpl;
  float fps;
  int32_t n_frames;
  int32_t frame_width;
  int32_t frame_height;
};
struct mtmd_video_config mtmd_get_video_config(const mtmd_context *ctx, int32_t src_width, int32_t src_height, int32_t src_n_frames, float src_fps);
const char *mtmd_get_marker(const mtmd_context *ctx);
mtmd_bitmap *mtmd_bitmap_init(uint32_t nx, uint32_t ny, const unsigned char *data);
mtmd_bitmap *mtmd_bitmap_init_from_audio(size_t n_samples, const float *data);
uint32_t mtmd_bitmap_get_nx(const mtmd_bitmap *bitmap);
uint32_t mtmd_bitmap_get_ny(const mtmd_bitmap *bitmap);
const unsigned char *mtmd_bitmap_get_data(const mtmd_bitmap *bitmap);
size_t mtmd_bitmap_get_n_bytes(const mtmd_bitmap *bitmap);
bool mtmd_bitmap_is_audio(const mtmd_bitmap *bitmap);
bool mtmd_bitmap_is_voice(const mtmd_bitmap *bitmap);
void mtmd_bitmap_free(mtmd_bitmap *bitmap);
const char *mtmd_bitmap_get_id(const mtmd_bitmap *bitmap);
void mtmd_bitmap_set_id(mtmd_bitmap *bitmap, const char *id);
void mtmd_bitmap_set_mergeable(mtmd_bitmap *bitmap, bool mergeable);
void mtmd_bitmap_set_is_video(mtmd_bitmap *bitmap, bool is_video);
void mtmd_bitmap_set_transcript(mtmd_bitmap *bitmap, const char *transcript);
typedef int (*mtmd_bitmap_lazy_callback)(size_t chunk_idx, void *user_data, mtmd_bitmap **out_bitmap, char **out_text);
mtmd_bitmap *mtmd_bitmap_init_lazy(const mtmd_context *ctx, const char *id, void *user_data, mtmd_bitmap_lazy_callback callback);
mtmd_input_chunks *mtmd_input_chunks_init(void);
size_t mtmd_input_chunks_size(const mtmd_input_chunks *chunks);
const mtmd_input_chunk *mtmd_input_chunks_get(const mtmd_input_chunks *chunks, size_t idx);
void mtmd_input_chunks_free(mtmd_input_chunks *chunks);
enum mtmd_input_chunk_type mtmd_input_chunk_get_type(const mtmd_input_chunk *chunk);
const llama_token *mtmd_input_chunk_get_tokens_text(const mtmd_input_chunk *chunk, size_t *n_tokens_output);
const mtmd_image_tokens *mtmd_input_chunk_get_tokens_image(const mtmd_input_chunk *chunk);
size_t mtmd_input_chunk_get_n_tokens(const mtmd_input_chunk *chunk);
const char *mtmd_input_chunk_get_id(const mtmd_input_chunk *chunk);
llama_pos mtmd_input_chunk_get_n_pos(const mtmd_input_chunk *chunk);
mtmd_input_chunk *mtmd_input_chunk_copy(const mtmd_input_chunk *chunk);
void mtmd_input_chunk_free(mtmd_input_chunk *chunk);
mtmd_input_chunk *mtmd_input_chunk_get_placeholder(const mtmd_input_chunk *chunk);
int32_t mtmd_input_chunk_save(const mtmd_input_chunk *chunk, char *out_buf, size_t out_len, size_t *expected_out_len);
mtmd_input_chunk *mtmd_input_chunk_load(const char *buf, size_t len);
size_t mtmd_image_tokens_get_n_tokens(const mtmd_image_tokens *image_tokens);
const char *mtmd_image_tokens_get_id(const mtmd_image_tokens *image_tokens);
llama_pos mtmd_image_tokens_get_n_pos(const mtmd_image_tokens *image_tokens);
size_t mtmd_image_tokens_get_nx(const mtmd_image_tokens *image_tokens);
size_t mtmd_image_tokens_get_ny(const mtmd_image_tokens *image_tokens);
struct mtmd_decoder_pos {
  uint32_t t;
  uint32_t x;
  uint32_t y;
  uint32_t z;
};
struct mtmd_decoder_pos mtmd_image_tokens_get_decoder_pos(const mtmd_image_tokens *image_tokens, llama_pos pos_0, size_t i);
int32_t mtmd_tokenize(const mtmd_context *ctx, mtmd_input_chunks *output, const mtmd_input_text *text, const mtmd_bitmap * const *bitmaps, size_t n_bitmaps);
int32_t mtmd_tokenize_from_parts(const mtmd_context *ctx, mtmd_input_chunks *output, const mtmd_input_part * const *parts, size_t n_parts, bool add_special);
int32_t mtmd_encode(mtmd_context *ctx, const mtmd_image_tokens *image_tokens);
int32_t mtmd_encode_chunk(mtmd_context *ctx, const mtmd_input_chunk *chunk);
float *mtmd_get_output_embd(mtmd_context *ctx);
mtmd_batch *mtmd_batch_init(mtmd_context *ctx);
void mtmd_batch_free(mtmd_batch *batch);
int32_t mtmd_batch_add_chunk(mtmd_batch *batch, const mtmd_input_chunk *chunk);
int32_t mtmd_batch_encode(mtmd_batch *batch);
float *mtmd_batch_get_output_embd(mtmd_batch *batch, const mtmd_input_chunk *chunk);
void mtmd_log_set(ggml_log_callback log_callback, void *user_data);
struct mtmd_caps {
  bool inp_vision;
  bool inp_audio;
  bool gen_audio;
};
struct mtmd_caps mtmd_get_cap_from_file(const char *mmproj_fname);
bool mtmd_support_audio_stream(const mtmd_context *ctx);
struct mtmd_audio_stream;
typedef struct mtmd_audio_stream mtmd_audio_stream;
struct mtmd_audio_stream_params {
  int32_t step_ms;
  const llama_token *prompt;
  size_t n_prompt;
};
struct mtmd_audio_stream_params mtmd_audio_stream_params_default(void);
mtmd_audio_stream *mtmd_audio_stream_init(mtmd_context *ctx, struct mtmd_audio_stream_params params);
void mtmd_audio_stream_free(mtmd_audio_stream *stream);
int32_t mtmd_audio_stream_push(mtmd_audio_stream *stream, const float *samples, size_t n_samples);
int32_t mtmd_audio_stream_flush(mtmd_audio_stream *stream, bool end);
int32_t mtmd_audio_stream_step(mtmd_audio_stream *stream, llama_token last_token);
const float *mtmd_audio_stream_get_output_embd(const mtmd_audio_stream *stream);
bool mtmd_audio_stream_is_seq_start(const mtmd_audio_stream *stream);
int64_t mtmd_audio_stream_get_n_rows(const mtmd_audio_stream *stream);
int64_t mtmd_audio_stream_get_n_rows_flushed(const mtmd_audio_stream *stream);
enum mtmd_gen_audio_type {
  MTMD_GEN_AUDIO_TYPE_NONE,
  MTMD_GEN_AUDIO_TYPE_QWEN3TTS,
  MTMD_GEN_AUDIO_TYPE_POCKETTTS,
  MTMD_GEN_AUDIO_TYPE_SOPRANO,
  MTMD_GEN_AUDIO_TYPE_LFM3A,
  MTMD_GEN_AUDIO_TYPE_CHATTERBOX,
  MTMD_GEN_AUDIO_TYPE_DRAMA3,
  MTMD_GEN_AUDIO_TYPE_ZONOS3,
  MTMD_GEN_AUDIO_TYPE_YUE2,
  MTMD_GEN_AUDIO_TYPE_MINIMAX_MUSIC3,
  MTMD_GEN_AUDIO_TYPE_FISH_S2,
  MTMD_GEN_AUDIO_TYPE_MOSHI,
  MTMD_GEN_AUDIO_TYPE_KOKORO,
  MTMD_GEN_AUDIO_TYPE_TINY_VOCA,
  MTMD_GEN_AUDIO_TYPE_VOXCPM2
};
struct mtmd_gen_audio_info {
  enum mtmd_gen_audio_type type;
  int32_t sample_rate;
  int32_t n_channels;
  const char *model_variant;
  int32_t n_voices;
};
struct mtmd_gen_audio_info mtmd_gen_audio_get_info(const mtmd_context *ctx);
size_t mtmd_gen_audio_read_tensor(mtmd_context *ctx, const char *name, float *out, size_t n_max);
const char *mtmd_gen_audio_voice_name(const mtmd_context *ctx, int32_t idx);
int32_t mtmd_gen_audio_g2p(const mtmd_context *ctx, const char *word, char *buf, size_t buf_size);
mtmd_bitmap *mtmd_gen_audio_get_voice(const mtmd_context *ctx, const char *name);
enum mtmd_gen_process_type {
  MTMD_GEN_PROCESS_TYPE_GEN_CODE,
  MTMD_GEN_PROCESS_TYPE_GEN_WAV
};
struct mtmd_gen_inp {
  enum mtmd_gen_process_type type;
  int32_t code0;
  float *embd;
  int32_t top_k;
  float top_p;
  float temp;
  float penalty_repeat;
  int32_t penalty_last_n;
  int32_t *codes;
  size_t n_codes;
  const float *feats;
  size_t n_feats;
  float speed;
  const uint8_t *backbone_state;
  size_t backbone_state_size;
  int32_t backbone_n_past;
  int32_t n_steps;
  float cfg_scale;
};
struct mtmd_gen_out {
  const int32_t *codes;
  size_t n_codes;
  const float *feats;
  size_t n_feats;
  const float *embd;
  bool is_eos;
  const float *audio;
  size_t n_samples;
};
struct mtmd_gen_state_params {
  uint32_t seed;
};
struct mtmd_gen_state_params mtmd_gen_state_params_default(void);
mtmd_gen_state *mtmd_gen_state_init(mtmd_context *ctx, struct mtmd_gen_state_params params);
void mtmd_gen_state_free(mtmd_gen_state *state);
void mtmd_gen_state_reset(mtmd_gen_state *state);
int32_t mtmd_gen_state_set_ref(mtmd_context *ctx, mtmd_gen_state *state);
const int32_t *mtmd_gen_state_get_ref_codes(const mtmd_gen_state *state, size_t *n_codes);
struct mtmd_gen_inp mtmd_gen_inp_default(const mtmd_context *ctx);
int32_t mtmd_gen_audio_process(mtmd_context *ctx, mtmd_gen_state *state, const struct mtmd_gen_inp *inp, struct mtmd_gen_out *out);
mtmd_input_chunks *mtmd_test_create_input_chunks(void);
struct mtmd_helper_video;
typedef struct mtmd_helper_video mtmd_helper_video;
struct mtmd_helper_video_stream_info {
  uint32_t width;
  uint32_t height;
  float fps;
  int32_t n_frames;
  float duration;
};
struct mtmd_helper_video_decoder {
  void *(*open)(void *user_data, const char *path, const unsigned char *buf, size_t len, struct mtmd_helper_video_stream_info *info);
  bool (*start)(void *state, uint32_t width, uint32_t height, float fps, bool *fps_picked);
  bool (*read_frame)(void *state, unsigned char *rgb, uint32_t width, uint32_t height);
  const float *(*read_audio)(void *state, int sample_rate, size_t *n_samples);
  void (*close)(void *state);
  void *user_data;
};
struct mtmd_helper_video_init_params {
  float fps_target;
  const char *ffmpeg_bin_dir;
  int64_t timestamp_interval_ms;
  bool no_soundtrack;
  const struct mtmd_helper_video_decoder *decoder;
};
struct mtmd_helper_video_init_params mtmd_helper_video_init_params_default(void);
struct mtmd_helper_init_opt {
  struct mtmd_helper_video_init_params video_params;
};
typedef struct mtmd_helper_init_opt mtmd_helper_init_opt;
struct mtmd_helper_init_opt mtmd_helper_init_opt_default(void);
void mtmd_helper_log_set(ggml_log_callback log_callback, void *user_data);
struct mtmd_helper_bitmap_wrapper {
  mtmd_bitmap *bitmap;
  mtmd_helper_video *video_ctx;
};
struct mtmd_helper_bitmap_wrapper mtmd_helper_bitmap_init_from_file(const mtmd_context *ctx, const char *fname, bool placeholder, struct mtmd_helper_init_opt opt);
struct mtmd_helper_bitmap_wrapper mtmd_helper_bitmap_init_from_buf(const mtmd_context *ctx, const unsigned char *buf, size_t len, bool placeholder, struct mtmd_helper_init_opt opt);
enum mtmd_helper_media_type {
  MTMD_HELPER_MEDIA_TYPE_UNKNOWN,
  MTMD_HELPER_MEDIA_TYPE_IMAGE,
  MTMD_HELPER_MEDIA_TYPE_AUDIO,
  MTMD_HELPER_MEDIA_TYPE_VIDEO
};
struct mtmd_helper_media_meta {
  enum mtmd_helper_media_type type;
  uint32_t width;
  uint32_t height;
  int32_t sample_rate;
  float duration;
  int32_t n_frames;
};
typedef struct mtmd_helper_media_meta mtmd_helper_media_meta;
int32_t mtmd_helper_get_media_meta(const unsigned char *buf, size_t len, struct mtmd_helper_init_opt opt, struct mtmd_helper_media_meta *out);
struct mtmd_helper_resampler;
typedef struct mtmd_helper_resampler mtmd_helper_resampler;
mtmd_helper_resampler *mtmd_helper_resampler_init(int32_t rate_in, int32_t rate_out);
void mtmd_helper_resampler_free(mtmd_helper_resampler *ctx);
int64_t mtmd_helper_resampler_process(mtmd_helper_resampler *ctx, const float *in, size_t n_in, const float **out);
size_t mtmd_helper_get_n_tokens(const mtmd_input_chunks *chunks);
llama_pos mtmd_helper_get_n_pos(const mtmd_input_chunks *chunks);
void mtmd_helper_image_get_decoder_pos(const mtmd_image_tokens *image, llama_pos pos_0, struct mtmd_decoder_pos *out_pos);
int32_t mtmd_helper_eval_chunks(mtmd_context *ctx, struct llama_context *lctx, const mtmd_input_chunks *chunks, llama_pos n_past, llama_seq_id seq_id, int32_t n_batch, bool logits_last, llama_pos *new_n_past);
int32_t mtmd_helper_eval_chunk_single(mtmd_context *ctx, struct llama_context *lctx, const mtmd_input_chunk *chunk, llama_pos n_past, llama_seq_id seq_id, int32_t n_batch, bool logits_last, llama_pos *new_n_past);
struct mtmd_helper_embd_batch {
  int32_t n_tokens;
  const float *embd;
  int32_t n_embd;
  const llama_pos *pos;
  int32_t n_pos;
  llama_seq_id seq_id;
};
typedef int32_t (*mtmd_helper_post_decode_callback)(const struct mtmd_helper_embd_batch *batch, void *user_data);
int32_t mtmd_helper_decode_image_chunk(mtmd_context *ctx, struct llama_context *lctx, const mtmd_input_chunk *chunk, float *encoded_embd, llama_pos n_past, llama_seq_id seq_id, int32_t n_batch, llama_pos *new_n_past, mtmd_helper_post_decode_callback callback, void *user_data);
struct mtmd_helper_video_info {
  uint32_t width;
  uint32_t height;
  float fps;
  int32_t n_frames;
};
mtmd_helper_video *mtmd_helper_video_init(const struct mtmd_context *mctx, const char *path, struct mtmd_helper_video_init_params params);
mtmd_helper_video *mtmd_helper_video_init_from_buf(const struct mtmd_context *mctx, const unsigned char *buf, size_t len, struct mtmd_helper_video_init_params params);
void mtmd_helper_video_free(mtmd_helper_video *ctx);
struct mtmd_helper_video_info mtmd_helper_video_get_info(const mtmd_helper_video *ctx);
int32_t mtmd_helper_video_read_next(mtmd_helper_video *ctx, mtmd_bitmap **out_bitmap, char **out_text);
struct mtmd_helper_cap {
  bool chat;
  bool vision;
  bool audio;
  bool video;
  bool audio_stream;
  bool audio_duplex;
  bool text_gen;
  bool audio_gen;
  bool audio_gen_spk_ref;
};
typedef struct mtmd_helper_cap mtmd_helper_cap;
struct mtmd_helper_cap mtmd_helper_get_capabilities(const struct llama_model *model, const struct mtmd_context *mctx);
bool mtmd_helper_model_can_chat(const struct llama_context *lctx, const struct mtmd_context *mctx);
bool mtmd_helper_support_video(const struct mtmd_context *ctx);
struct mtmd_helper_gen_audio;
typedef struct mtmd_helper_gen_audio mtmd_helper_gen_audio;
enum mtmd_helper_gen_audio_outtype {
  MTMD_HELPER_GEN_AUDIO_OUTTYPE_PCM,
  MTMD_HELPER_GEN_AUDIO_OUTTYPE_WAV
};
enum mtmd_helper_gen_audio_out_mode {
  MTMD_HELPER_GEN_AUDIO_OUT_AUTO,
  MTMD_HELPER_GEN_AUDIO_OUT_TEXT,
  MTMD_HELPER_GEN_AUDIO_OUT_AUDIO,
  MTMD_HELPER_GEN_AUDIO_OUT_MIXED
};
struct mtmd_helper_gen_audio_inp {
  bool stream;
  llama_seq_id seq_id;
  const char *prompt;
  size_t prompt_len;
  int32_t n_past;
  enum mtmd_helper_gen_audio_out_mode out_mode;
  mtmd_bitmap *speaker_ref;
  const char *speaker_ref_text;
  const char *lang;
  int32_t top_k;
  float top_p;
  float temp;
  uint32_t seed;
  float speed;
  float loudness;
  float cfg_scale;
  int32_t flow_steps;
  enum mtmd_helper_gen_audio_outtype out_type;
};
struct mtmd_helper_gen_audio_inp mtmd_helper_gen_audio_inp_default(void);
mtmd_helper_gen_audio *mtmd_helper_gen_audio_init(struct llama_context *lctx, struct mtmd_context *mctx);
void mtmd_helper_gen_audio_free(mtmd_helper_gen_audio *ctx);
void mtmd_helper_gen_audio_reset(mtmd_helper_gen_audio *ctx);
int32_t mtmd_helper_gen_audio_max_frames(const mtmd_helper_gen_audio *ctx);
int32_t mtmd_helper_gen_audio_set_input(mtmd_helper_gen_audio *ctx, const struct mtmd_helper_gen_audio_inp *inp);
int32_t mtmd_helper_gen_audio_step_prompt(mtmd_helper_gen_audio *ctx, int32_t n_batch);
int32_t mtmd_helper_gen_audio_step_gen(mtmd_helper_gen_audio *ctx, llama_token sampled, const float *h_state_in, const float **h_state_out, bool *out_stop);
bool mtmd_helper_gen_audio_next_is_text(mtmd_helper_gen_audio *ctx);
const llama_logit_bias *mtmd_helper_gen_audio_get_logit_bias(mtmd_helper_gen_audio *ctx, size_t *n_bias);
int32_t mtmd_helper_audio_stream_get_logit_bias(const mtmd_context *mctx, const struct llama_model *model, llama_logit_bias *out, int32_t n_max);
int32_t mtmd_helper_gen_audio_get_output(mtmd_helper_gen_audio *ctx, int32_t *out_sample_rate, const char **out_data, size_t *out_data_len, int64_t *out_n_samples);
int32_t mtmd_helper_gen_audio_flush(mtmd_helper_gen_audio *ctx);
