// The child process that runs one block of a kernel on one core. It writes records to stdout, and reads replies.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "link.h"

namespace npusim {

Launch launch;

namespace {

// Each buffer and each GM tensor has a span of addresses, and a tensor starts in the middle of its own.
constexpr uint64_t SPAN = 1ull << 35, MOST_TENSORS = 128, BUFFER_BYTES = 16 << 20;
constexpr uint64_t EXTENT = (SPACES + MOST_TENSORS) * SPAN, COUNT_AHEAD_AT = 100000, MOST_REREADS = 20000;
uint64_t origin, tensor_bytes[MOST_TENSORS], tensors, records, most_records, records_at_tick, last_read, rereads;
bool is_constant[MOST_TENSORS], is_cube, only_counting;
Site last_site("", 0);
const void* last_code;
const Slot* stale;  // a freed buffer that the record in hand uses

char out[1 << 16], body[1 << 14];
size_t out_size, body_size;
int64_t head;
bool has_head;

void flush() {
    for (size_t done = 0; done < out_size;) {
        ssize_t count = write(1, out + done, out_size - done);
        if (count <= 0) _exit(1);
        done += count;
    }
    out_size = 0;
}

void add(char letter) { if (body_size < sizeof body) body[body_size++] = letter; }
void add(const char* text) { while (*text) add(*text++); }
void add_digits(uint64_t value) {
    if (value >= 10) add_digits(value / 10);
    add(char('0' + value % 10));
}
void add_number(int64_t value) {
    if (value < 0) add('-');
    add_digits(value < 0 ? -uint64_t(value) : value);
}
void put_text(const char* text) {
    add('"');
    for (size_t at = 0; text && text[at] && at < 4096; at++) {
        unsigned char letter = text[at];
        if (letter >= ' ' && letter != '"' && letter != '\\') add(char(letter));
        else add("\\u00"), add("0123456789abcdef"[letter >> 4]), add("0123456789abcdef"[letter & 15]);
    }
    add('"');
}
void add_items(const Arg* items, size_t count) {
    add('[');
    for (size_t at = 0; at < count && items[at].kind != Arg::ABSENT; at++) {
        if (at) add(',');
        put(items[at]);
    }
    add(']');
}

Ref ref_of(const Slot& slot) { return {"uint8", slot.space, slot.home.start, slot.home.bytes, slot.home}; }

// A line is what changes from run to run of a call (its GM offset, or an element and its bits), a space, and the rest.
void write_record(const char* call, Site site, Args templates, Args args, const uint64_t* bits = nullptr) {
    body_size = 0;
    add("[\""), add(call), add("\","), put_text(site.file), add(','), add_number(site.line), add(',');
    add_items(templates.begin(), templates.size()), add(','), add_items(args.begin(), args.size()), add("]\n");
    size_t size = body_size;
    add_number(has_head ? head : 0);
    if (bits) add(','), add_digits(*bits);
    add(' ');
    if (out_size + body_size > sizeof out) flush();
    memcpy(out + out_size, body + size, body_size - size);
    memcpy(out + out_size + body_size - size, body, size);
    out_size += body_size, has_head = false;
    if (const Slot* slot = stale) stale = nullptr, write_record("fault", site, {"freed"}, {ref_of(*slot)});
}

[[noreturn]] void stop(const char* fault, Site site, Args args) {
    if (only_counting) _exit(0);
    has_head = false;
    write_record("fault", site, {fault}, args);
    flush();
    _exit(0);
}

// A copy of this process runs on without writing, to learn in seconds whether the calls ever end.
void count_ahead() {
    pid_t copy = fork();
    int status = 0;
    if (copy == 0) {
        only_counting = true;
        alarm(20);
    } else if (copy > 0 && waitpid(copy, &status, 0) == copy && WIFEXITED(status) && WEXITSTATUS(status) == 2) {
        stop("endless", last_site, {most_records});
    }
}

struct Lent { uint64_t pointer; Ref ref; Site site{"", 0}; } lent[8];
struct { uint64_t pointer, bytes; const void* code; } pending;
unsigned lent_count;
void settle();

bool begin_record(Site site) {
    if (pending.bytes) settle();
    last_site = site;
    if (++records == COUNT_AHEAD_AT) count_ahead();
    if (only_counting && records > most_records) _exit(2);
    return !only_counting;
}

uint64_t reply() {
    if (only_counting) _exit(0);
    flush();
    unsigned long long value;
    if (scanf("%llu", &value) != 1) _exit(1);
    return value;
}

void access(const char* call, Ref ref, Site site, const void* code, const uint64_t* bits) {
    if (!begin_record(site)) return;
    rereads = !bits && ref.address == last_read ? rereads + 1 : 0, last_read = ref.address;
    if (rereads == MOST_REREADS) stop("rereads", site, {rereads});
    if (ref.space != GM) head = ref.address, has_head = true, ref.address = ref.bytes = 0;
    write_record(call, site, {}, {ref, code ? int64_t((const char*)code - (const char*)&run) : int64_t(0)}, bits);
}

Ref ref_at(uint64_t pointer, const char* type) {
    uint64_t span = (pointer - origin) / SPAN;
    if (span >= SPACES) return {type, GM, pointer};
    return {type, int(span), (pointer - origin) % SPAN};
}

// Loads or stores the bytes behind a pointer. The compiler's thread instrumentation reports each use of one.
void through_pointer(uint64_t pointer, size_t bytes, bool writes, const void* code) {
    while (bytes) {
        size_t size = bytes >= 8 ? 8 : bytes >= 4 ? 4 : bytes >= 2 ? 2 : 1;
        Ref ref = ref_at(pointer, size == 8 ? "int64" : size == 4 ? "uint32" : size == 2 ? "uint16" : "uint8");
        Site site = last_site;
        const char* call = writes ? "store through a pointer" : "load through a pointer";
        for (unsigned age = 1; age <= 8 && code; age++) {
            const Lent& each = lent[(lent_count - age) % 8];
            if (each.pointer == pointer) ref = each.ref, site = each.site, code = nullptr;
        }
        if (!code) call = writes ? "SetValue" : "GetValue";
        uint64_t bits = 0, span = (pointer - origin) / SPAN, offset = (pointer - origin) % SPAN;
        bool mapped = span < SPACES ? offset + size <= BUFFER_BYTES
                                    : offset >= SPAN / 2 && offset - SPAN / 2 + size <= tensor_bytes[span - SPACES];
        if (writes && mapped) memcpy(&bits, (void*)pointer, size);
        access(call, ref, site, code, writes ? &bits : nullptr);
        if (!writes || !mapped) bits = reply();  // Python refuses what is out of bounds
        if (!writes) memcpy((void*)pointer, &bits, size);
        pointer += size, bytes -= size;
    }
}

void settle() {
    auto written = pending;
    pending.bytes = 0;
    through_pointer(written.pointer, written.bytes, true, written.code);
}

// A store is reported before it happens, so it is sent only when the next thing is.
inline void touch(const void* place, size_t bytes, bool writes, const void* code) {
    uint64_t pointer = uint64_t(place), span = (pointer - origin) / SPAN;
    last_code = code;
    if (pointer - origin >= EXTENT || !origin) return;
    uint64_t offset = (pointer - origin) % SPAN - SPAN / 2;
    bool inside = span < SPACES || (offset < SPAN / 2 && offset + bytes <= tensor_bytes[span - SPACES]);
    if (!inside) return through_pointer(pointer, bytes, writes, code);
    if (writes) {
        if (pending.bytes) settle();
        pending = {pointer, bytes, code};
    } else if (span < SPACES || !is_constant[span - SPACES]) {
        auto later = pending;  // it may be the store of this very value
        if (later.pointer < pointer + bytes && pointer < later.pointer + later.bytes) later.bytes = 0;
        else pending.bytes = 0;
        through_pointer(pointer, bytes, false, code);
        pending = later;
    }
}

void on_signal(int number) {
    if (number == SIGVTALRM && records_at_tick != records + 1) {
        records_at_tick = records + 1;
        return;
    }
    stop(number == SIGVTALRM ? "spins" : "crash", last_site, {number, (const char*)last_code - (const char*)&run});
}

void watch(double seconds) {
    static char spare[1 << 17];
    stack_t stack = {};
    stack.ss_sp = spare, stack.ss_size = sizeof spare;
    sigaltstack(&stack, nullptr);
    struct sigaction action = {};
    action.sa_handler = on_signal, action.sa_flags = SA_ONSTACK | SA_RESTART;
    for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT, SIGVTALRM}) sigaction(number, &action, nullptr);
    timeval period = {long(seconds), int(seconds * 1e6) % 1000000};
    itimerval every = {period, period};
    setitimer(ITIMER_VIRTUAL, &every, nullptr);
}

void read_bytes(void* bytes, size_t size) {
    for (size_t at = 0; at < size; at++)
        if (scanf("%2hhx", (unsigned char*)bytes + at) != 1) _exit(1);
}

void open_span(uint64_t start, uint64_t bytes) {
    if (mprotect((void*)start, bytes, PROT_READ | PROT_WRITE)) stop("memory", last_site, {});
}

constexpr int EVENT_IDS = 8, MOST_SLOTS = 64, HELD_BY_CUBE = 3;
uint8_t ids_taken[64];

void flag(const char* call, const char* word, int event, int id, Site site) { send(call, site, {word}, {event, id}); }

void wait(const char* word, int event, int& id, Site site) {
    flag("queue_wait", word, event, id, site);
    if (id >= 0) release_id(event, id);
    id = -1;
}

void require_buffers(const Queue& queue, const char* word, Site site) {
    if (!queue.count) stop("no buffers", site, {word});
}

void remove(Queue& queue, int at) {
    memmove(queue.entries + at, queue.entries + at + 1, (--queue.length - at) * sizeof(Slot*));
}

}  // namespace

void put_list(const char* name, Args items) {
    add("{\""), add(name), add("\":"), add_items(items.begin(), items.size()), add('}');
}

void Ref::npusim_put() const {
    const Ref& ref = *this;
    if (ref.space != GM) {
        const Home& home = ref.home;
        return put_list("L", {ref.type, ref.space, ref.address, ref.bytes, home.file, home.line, home.index, home.start, home.bytes});
    }
    uint64_t number = (ref.address - origin) / SPAN - SPACES;
    if (number >= tensors) return put_list("G", {ref.type, -1, 0, 0});
    int64_t offset = (ref.address - origin) % SPAN - SPAN / 2;
    if (!has_head) head = offset, has_head = true;
    put_list("G", {ref.type, number, offset - head, ref.bypass});
}

bool put_pointer(const void* pointer, const char* type) {
    if (!pointer) add('0');
    else if (uint64_t(pointer) - origin < EXTENT) ref_at(uint64_t(pointer), type).npusim_put();
    else return false;
    return true;
}

void put(const Arg& arg) {
    char digits[32];
    switch (arg.kind) {
        case Arg::ABSENT: return add("null");
        case Arg::SIGNED: return add_number(arg.whole);
        case Arg::UNSIGNED: return add_digits(arg.whole);
        case Arg::TEXT: return put_text((const char*)arg.object);
        case Arg::LIST: return add_items((const Arg*)arg.object, arg.count);
        case Arg::REAL:
            if (arg.real != arg.real) return add("NaN");
            if (arg.real - arg.real != 0) return add(arg.real < 0 ? "-Infinity" : "Infinity");
            snprintf(digits, sizeof digits, "%.17e", arg.real);
            return add(digits);
        case Arg::OBJECT:
            if (!arg.pitch) return arg.write(arg.object);
            for (size_t at = 0; at < arg.count && at < 64; at++) add(at ? ',' : '['), arg.write((const char*)arg.object + at * arg.pitch);
            return add(']');
    }
}

void send(const char* call, Site site, Args templates, Args args) {
    if (strcmp(call, "dcci") && strcmp(call, "DataCacheCleanAndInvalid")) rereads = 0;
    if (begin_record(site)) write_record(call, site, templates, args);
}

uint64_t ask(const char* call, Site site, Args templates, Args args) {
    send(call, site, templates, args);
    return reply();
}

void failed(const char* condition, Site site) { stop("assert", site, {condition}); }

uint64_t base_of(int space) { return origin + space * SPAN; }

uint64_t load(const Ref& ref, Site site) {
    access("GetValue", ref, site, nullptr, nullptr);
    return reply();
}

void store(const Ref& ref, const void* value, size_t bytes, Site site) {
    uint64_t bits = 0;
    memcpy(&bits, value, bytes);
    access("SetValue", ref, site, nullptr, &bits);
}

void* lend(const Ref& ref, Site site) {
    uint64_t pointer = ref.space == GM ? ref.address : base_of(ref.space) + ref.address;
    lent[lent_count++ % 8] = {pointer, ref, site};
    last_site = site;
    return (void*)pointer;
}

void read_argument(void* bytes, size_t size) {
    char kind;
    unsigned long long count;
    if (scanf(" %c %llu", &kind, &count) != 2) _exit(1);
    if (kind == 'v') return read_bytes(bytes, size);
    uint64_t pointer = origin + (SPACES + tensors) * SPAN + SPAN / 2;
    if (kind == 'l') {  // so many tensors, and then a table that ends with their addresses
        uint64_t members[MOST_TENSORS];
        for (uint64_t at = 0; at < count; at++) read_argument(members + at, sizeof pointer);
        read_argument(&pointer, sizeof pointer);
        memcpy((char*)pointer + tensor_bytes[tensors - 1] - count * sizeof pointer, members, count * sizeof pointer);
        return void(memcpy(bytes, &pointer, sizeof pointer));
    }
    open_span(pointer, count);
    if (kind == 'c') read_bytes((void*)pointer, count);
    if (kind == 'w') launch.workspace = (uint8_t*)pointer;
    is_constant[tensors] = kind == 'c', tensor_bytes[tensors++] = count;
    memcpy(bytes, &pointer, sizeof pointer);
}

int event_id(int event, bool take, Site site) {
    int id = __builtin_ctz(~ids_taken[event]);
    if (id == EVENT_IDS) stop("no ids", site, {event});
    ids_taken[event] |= take << id;
    return id;
}

void release_id(int event, int id) { ids_taken[event] &= ~(1 << id); }

Slot* init_buffer(Pool& pool, int space, int count, uint32_t bytes, const uint32_t* addresses, Site site) {
    if ((pool.count += count) > MOST_SLOTS) stop("too many buffers", site, {MOST_SLOTS});
    Slot* slots = (Slot*)calloc(count + 1, sizeof(Slot));
    for (int index = 0; index < count; index++) {
        uint32_t size = ((addresses ? addresses[2 * index + 1] : bytes) + 31) / 32 * 32;
        uint32_t start = addresses ? addresses[2 * index] : pool.start + pool.top[space];
        slots[index] = {{site.file, site.line, count > 1 ? index : ONLY_BUFFER, start, size}, space, -1, false, 0, -1, 0, -1, pool.slots};
        pool.slots = slots + index;
        if (!addresses) pool.top[space] += size;
        if (pool.bytes && pool.top[space] > pool.bytes) stop("pool is full", site, {pool.top[space], pool.bytes});
        if (space != GM) send("InitBuffer", site, {}, {ref_of(slots[index])});
    }
    return slots;
}

void init_pool(Pool& parent, Pool& pool, int space, uint32_t bytes, const Pool* shared, Site site) {
    pool.bytes = (bytes + 31) / 32 * 32;
    pool.start = shared ? shared->start : parent.start + parent.top[space];
    if (!shared) parent.top[space] += pool.bytes;
    if (parent.bytes && parent.top[space] > parent.bytes) stop("pool is full", site, {parent.top[space], parent.bytes});
    send("InitBufPool", site, {}, {space, pool.start + pool.bytes});
}

void open_pipe(Pool& pool, Site site) {
    pool = {};
    memset(ids_taken, 0, sizeof ids_taken);
    send("TPipe", site, {}, {});
    for (int held = 0; is_cube && held < HELD_BY_CUBE; held++)
        flag("queue_set", "TPipe", event(M, MTE1), event_id(event(M, MTE1), true, site), site);
}

static void drain(Pool& pool, const char* word, Site site) {
    for (Slot* slot = pool.slots; slot; slot = slot->next)
        if (slot->free_id >= 0) wait(word, slot->free_event, slot->free_id, site);
    memset(pool.top, 0, sizeof pool.top);
    pool.slots = nullptr, pool.count = 0;
}

void reset_pool(Pool& pool, bool is_pipe, Site site) {
    drain(pool, "Reset", site);
    if (!is_pipe) return;
    memset(ids_taken, 0, sizeof ids_taken);
    ids_taken[event(M, MTE1)] = is_cube * ((1 << HELD_BY_CUBE) - 1);
    send("TPipe", site, {}, {});
}

void close_pipe(Pool& pool, bool barrier, Site site) {
    drain(pool, "~TPipe", site);
    for (int held = 0; is_cube && held < HELD_BY_CUBE; held++) flag("queue_wait", "~TPipe", event(M, MTE1), held, site);
    if (barrier) send("~TPipe", site, {}, {});
}

Slot* alloc_tensor(Queue& queue, Site site) {
    require_buffers(queue, "AllocTensor", site);
    for (int tried = 0; tried < queue.count; tried++) {
        Slot* slot = queue.slots + queue.cursor;
        queue.cursor = (queue.cursor + 1) % queue.count;
        if (slot->taken) continue;
        slot->taken = true, slot->turn++;
        // A queue that serves both directions hands a buffer that MTE3 read to MTE2.
        bool turns = slot->free_id >= 0 && slot->free_event == event(MTE3, V) && queue.free_event == event(V, MTE2);
        wait("AllocTensor", slot->free_event, slot->free_id, site);
        if (turns) {
            int id = event_id(event(MTE3, MTE2), false, site);
            for (const char* call : {"queue_set", "queue_wait"}) flag(call, "AllocTensor", event(MTE3, MTE2), id, site);
        }
        return slot;
    }
    stop("no free buffer", site, {ref_of(*queue.slots), queue.count});
}

void enque(Queue& queue, Slot* slot, int event, Site site) {
    require_buffers(queue, "EnQue", site);
    if (!slot) stop("foreign tensor", site, {"EnQue"});
    if (queue.depth && queue.length >= queue.depth && !queue.overfull.file) queue.overfull = site;
    if (queue.length == MOST_SLOTS) remove(queue, 0);
    if (queue.depth) queue.entries[queue.length++] = slot;
    // A flag that no DeQue took stays set, and the checks then find what raced.
    if (slot->ready_id >= 0 || queue.space == GM) return;
    slot->ready_event = event, slot->ready_id = event_id(event, true, site);
    flag("queue_set", "EnQue", event, slot->ready_id, site);
}

Slot* deque(Queue& queue, Slot* slot, Site site) {
    require_buffers(queue, "DeQue", site);
    if (queue.overfull.file) stop("queue is full", queue.overfull, {ref_of(*queue.slots), queue.depth});
    if (queue.depth ? !queue.length : !slot || slot->ready_id < 0) stop("queue is empty", site, {ref_of(*queue.slots)});
    if (queue.depth) slot = queue.entries[0], remove(queue, 0);
    wait("DeQue", slot->ready_event, slot->ready_id, site);
    return slot;
}

void free_tensor(Queue& queue, Slot* slot, Site site) {
    if (!slot) stop("foreign tensor", site, {"FreeTensor"});
    if (slot->free_id >= 0) stop("freed twice", site, {ref_of(*slot)});
    for (int at = queue.length; at--;)
        if (queue.entries[at] == slot) remove(queue, at);
    slot->taken = false, slot->turn++;
    if (queue.space == GM) return;
    slot->free_event = queue.free_event, slot->free_id = event_id(queue.free_event, true, site);
    flag("queue_set", "FreeTensor", slot->free_event, slot->free_id, site);
}

void use(const Slot* slot, uint32_t turn) { if (slot && slot->turn != turn) stale = slot; }

void free_events(Queue& queue, Site site) {
    for (Slot* slot = queue.slots; slot < queue.slots + queue.count; slot++)
        if (slot->free_id >= 0) wait("FreeAllEvent", slot->free_event, slot->free_id, site);
}

}  // namespace npusim

#define HOOK(name, size, writes) \
    extern "C" void __tsan_##name(void* place) { npusim::touch(place, size, writes, __builtin_return_address(0)); }
#define HOOKS(size) \
    HOOK(read##size, size, false) HOOK(write##size, size, true) \
    HOOK(unaligned_read##size, size, false) HOOK(unaligned_write##size, size, true)
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

extern "C" {
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_read(void*) {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_read_range(void* place, size_t bytes) { npusim::touch(place, bytes, false, __builtin_return_address(0)); }
void __tsan_write_range(void* place, size_t bytes) { npusim::touch(place, bytes, true, __builtin_return_address(0)); }
void* __tsan_memmove(void* to, const void* from, size_t bytes) {
    npusim::touch(from, bytes, false, __builtin_return_address(0));
    npusim::touch(to, bytes, true, __builtin_return_address(0));
    return memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, const void* from, size_t bytes) { return __tsan_memmove(to, from, bytes); }
void* __tsan_memset(void* to, int value, size_t bytes) {
    npusim::touch(to, bytes, true, __builtin_return_address(0));
    return memset(to, value, bytes);
}
// The compiler describes an array by its place in the source, and by types whose names start at their fifth byte.
struct Array { const char* file; uint32_t line, column; const char* type; };
void __ubsan_handle_out_of_bounds(const Array* array, intptr_t index) {
    npusim::stop("index", npusim::Site(array->file, array->line), {int32_t(index), array->type + 4});
}
void __cxa_pure_virtual() { abort(); }
}

// With no arguments it describes the entry. Else: is_cube block blocks sub_block sub_blocks most_calls seconds.
int main(int count, char** words) {
    using namespace npusim;
    if (count == 1) {
        describe();
    } else {
        is_cube = atoi(words[1]), most_records = atoll(words[6]);
        launch = {atoll(words[2]), atoll(words[3]), atoll(words[4]), atoll(words[5]), nullptr};
        watch(atof(words[7]));
        void* start = mmap(nullptr, EXTENT + SPAN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (start == MAP_FAILED) stop("memory", last_site, {});
        origin = (uint64_t(start) + SPAN - 1) / SPAN * SPAN;
        for (int space = UB; space < SPACES; space++) open_span(base_of(space), BUFFER_BYTES);
        run();
        send("end", last_site, {}, {});
    }
    if (!only_counting) flush();
    _exit(0);
}
