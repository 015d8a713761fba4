/* A float32 attention in plain C, with the harness that runs it on attnspec's vectors.
 *
 *   attnspec vectors export vectors --kind attention --dtype float32 \
 *       --only causal,cross,more_queries,top_left,bottom_right,offset,gqa,value_width,scale,long
 *   cc -O2 attention.c -o attention -lm
 *   mkdir results && ./attention vectors results
 *   attnspec vectors check vectors results
 *
 * The harness assumes a little-endian machine, and a folder as attnspec wrote it.
 */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    long samples, heads, length, width;
    float *data;
} Tensor;

/* The implementation under test. */

static float *row(Tensor t, long sample, long head, long position) {
    return t.data + ((sample * t.heads + head) * t.length + position) * t.width;
}

/* One query against the first `visible` keys, in one pass. `out` starts as zeros. */
static void attend(const float *query, Tensor k, Tensor v, long sample, long head, long visible, float scale,
                   float *out) {
    float peak = -INFINITY, total = 0;
    for (long j = 0; j < visible; j++) {
        float score = 0;
        for (long d = 0; d < k.width; d++) score += query[d] * row(k, sample, head, j)[d];
        score *= scale;
        float new_peak = fmaxf(peak, score);
        float decay = expf(peak - new_peak), weight = expf(score - new_peak);
        for (long d = 0; d < v.width; d++) out[d] = out[d] * decay + weight * row(v, sample, head, j)[d];
        total = total * decay + weight;
        peak = new_peak;
    }
    for (long d = 0; d < v.width && visible > 0; d++) out[d] /= total;
}

static void attention(Tensor q, Tensor k, Tensor v, float scale, int causal, const long *offsets, Tensor out) {
    for (long b = 0; b < q.samples; b++)
        for (long h = 0; h < q.heads; h++)
            for (long i = 0; i < q.length; i++) {
                long seen = i + offsets[b] + 1, kv_head = h / (q.heads / k.heads);
                long visible = causal && seen < k.length ? seen : k.length;
                attend(row(q, b, h, i), k, v, b, kv_head, visible, scale, row(out, b, h, i));
            }
}

/* Files. */

static void *required(void *pointer, const char *what) {
    if (!pointer) {
        perror(what);
        exit(2);
    }
    return pointer;
}

static char *read_file(const char *folder, const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = required(fopen(path, "rb"), path);
    fseek(file, 0, SEEK_END);
    size_t size = ftell(file);
    rewind(file);
    char *bytes = required(calloc(size + 1, 1), path);
    required(fread(bytes, 1, size, file) == size ? bytes : NULL, path);
    fclose(file);
    return bytes;
}

static size_t count(Tensor t) { return t.samples * t.heads * t.length * t.width; }

static void write_npy(const char *folder, const char *id, Tensor t) {
    char path[4096], shape[118];
    snprintf(path, sizeof path, "%s/%s.output.npy", folder, id);
    snprintf(shape, sizeof shape, "{'descr': '<f4', 'fortran_order': False, 'shape': (%ld, %ld, %ld, %ld)}",
             t.samples, t.heads, t.length, t.width);
    FILE *file = required(fopen(path, "wb"), path);
    fwrite("\x93NUMPY\1\0\x76\0", 1, 10, file); /* version 1.0, with a header of 0x76 = 118 bytes */
    fprintf(file, "%-117s\n", shape);
    size_t written = fwrite(t.data, sizeof(float), count(t), file);
    required(fclose(file) == 0 && written == count(t) ? path : NULL, path);
}

/* Just enough JSON. A value is a pointer to its first character. */

static const char *after_gap(const char *text) { return text + strspn(text, " \t\r\n,:"); }

static const char *next(const char *value) {
    if (*value == '"') {
        for (value++; *value != '"'; value++) value += *value == '\\';
    } else if (*value == '{' || *value == '[') {
        for (value = after_gap(value + 1); *value != '}' && *value != ']';) value = next(value);
    } else {
        return after_gap(value + strcspn(value, ",}]"));
    }
    return after_gap(value + 1);
}

static const char *field(const char *object, const char *name) {
    size_t n = strlen(name);
    for (const char *key = after_gap(object + 1); *key == '"'; key = next(next(key)))
        if (!strncmp(key + 1, name, n) && key[n + 1] == '"') return next(key);
    return NULL;
}

static int is(const char *value, const char *text) { return !strncmp(value, text, strlen(text)); }

static long element(const char *array, long index) {
    const char *value = after_gap(array + 1);
    while (index--) value = next(value);
    return atol(value);
}

/* The harness. */

static Tensor tensor_in(char *safetensors, const char *name) {
    uint64_t header_size;
    memcpy(&header_size, safetensors, 8);
    const char *header = field(safetensors + 8, name), *shape = field(header, "shape");
    char *data = safetensors + 8 + header_size + element(field(header, "data_offsets"), 0);
    return (Tensor){element(shape, 0), element(shape, 1), element(shape, 2), element(shape, 3), (float *)data};
}

/* A case that needs more than we have gets no result, and the check reports it as missing. */
static int is_supported(const char *entry) {
    const char *ours = "\"causal\" \"non_causal\" \"cross\" \"more_queries\" \"top_left\" \"bottom_right\" "
                       "\"offset\" \"gqa\" \"value_width\" \"scale\" \"long\" \"odd_sizes\"";
    for (const char *name = after_gap(field(entry, "features") + 1); *name != ']'; name = next(name)) {
        char quoted[64];
        snprintf(quoted, sizeof quoted, "%.*s", (int)strcspn(name + 1, "\"") + 2, name);
        if (!strstr(ours, quoted)) return 0;
    }
    return is(field(entry, "kind"), "\"attention\"") && is(field(entry, "dtype"), "\"float32\"");
}

static void run(const char *entry, const char *vectors, const char *results) {
    char id[256], name[256];
    sscanf(field(entry, "id"), "\"%255[^\"]", id);
    sscanf(field(entry, "file"), "\"%255[^\"]", name);
    char *file = read_file(vectors, name);
    Tensor q = tensor_in(file, "q"), k = tensor_in(file, "k"), v = tensor_in(file, "v");
    Tensor out = {q.samples, q.heads, q.length, v.width, NULL};
    out.data = required(calloc(count(out), sizeof(float)), id);

    const char *options = field(entry, "options"), *given = field(options, "scale");
    float scale = is(given, "null") ? 1 / sqrtf(q.width) : strtof(given, NULL);
    long offsets[q.samples];
    for (long b = 0; b < q.samples; b++) offsets[b] = element(field(options, "offsets"), b);
    attention(q, k, v, scale, is(field(options, "causal"), "true"), offsets, out);

    write_npy(results, id, out);
    free(out.data);
    free(file);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s VECTORS RESULTS\n", argv[0]);
        return 2;
    }
    char *manifest = read_file(argv[1], "manifest.json");
    for (const char *entry = after_gap(field(manifest, "cases") + 1); *entry == '{'; entry = next(entry))
        if (is_supported(entry)) run(entry, argv[1], argv[2]);
    free(manifest);
    return 0;
}
