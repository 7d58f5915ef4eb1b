// How a kernel's calls reach Python: each is a line of JSON that runtime.cpp writes. The queues' state is here too.
#pragma once
#include <initializer_list>
#include <stddef.h>
#include <stdint.h>

namespace npusim {

enum Space { GM, UB, L1, L0A, L0B, L0C, BT, FB, SPACES };
enum Pipe { S, V, M, MTE1, MTE2, MTE3, ALL, FIX };
constexpr int event(int source, int target) { return source * 8 + target; }

// As a default argument, this is the caller's line. A file's name is its number in Python's list.
struct Site {
    const char* file;
    int line;
    explicit constexpr Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

// The on-chip allocation that a tensor lies in. `index` counts a queue's buffers, and is HAND_PLACED outside a TPipe.
enum { ONLY_BUFFER = -1, HAND_PLACED = -2 };
struct Home {
    const char* file;
    int line, index;
    uint32_t start, bytes;
};

// A tensor as an operand. In GM `address` is a pointer, and `bytes` is not used.
struct Ref {
    const char* type;
    int space;
    uint64_t address, bytes;
    Home home;
    bool bypass;
    void npusim_put() const;
};

bool put_pointer(const void* pointer, const char* type);

template <class T> constexpr const char* type_name() {
    if constexpr (requires { T::npusim_name; }) return T::npusim_name;
    else if constexpr (__is_same(T, void) || __is_class(T)) return "void";
    else if constexpr (__is_enum(T)) return type_name<__underlying_type(T)>();
    else if constexpr (__is_same(T, float)) return "fp32";
    else if constexpr (__is_same(T, double)) return "fp64";
    else if constexpr (__is_same(T, bool)) return "bool";
    else if constexpr (requires { T(1) << 1; }) {
        constexpr const char* names[2][4] = {{"uint8", "uint16", "uint32", "uint64"}, {"int8", "int16", "int32", "int64"}};
        return names[T(-1) < T(0)][__builtin_ctz(sizeof(T))];
    } else return "void";
}
template <class T> struct Bare { using type = T; };
template <class T> struct Bare<const T> : Bare<T> {};
template <class T> struct Bare<volatile T> : Bare<T> {};
template <class T> struct Bare<const volatile T> : Bare<T> {};
template <class T> struct Bare<T&> : Bare<T> {};
template <class T> constexpr const char* name_of = type_name<typename Bare<T>::type>();

struct Arg;
using Args = std::initializer_list<Arg>;
void put(const Arg& arg);
void put_list(const char* name, Args items);

// Any argument. One parameter list thus takes every form of a call, and Python tells the forms apart.
struct Arg {
    enum Kind { ABSENT, SIGNED, UNSIGNED, REAL, TEXT, LIST, OBJECT } kind;
    union { int64_t whole; double real; const void* object; };
    size_t count = 0, pitch = 0;
    void (*write)(const void*) = nullptr;

    explicit constexpr Arg(Kind kind) : kind(kind), whole(0) {}
    Arg(Args items) : kind(LIST), object(items.begin()), count(items.size()) {}
    Arg(int value) : kind(SIGNED), whole(value) {}
    Arg(long value) : kind(SIGNED), whole(value) {}
    Arg(long long value) : kind(SIGNED), whole(value) {}
    Arg(unsigned value) : kind(SIGNED), whole(value) {}
    Arg(unsigned long value) : kind(UNSIGNED), whole(value) {}
    Arg(unsigned long long value) : kind(UNSIGNED), whole(value) {}
    Arg(double value) : kind(REAL), real(value) {}
    Arg(decltype(nullptr)) : kind(SIGNED), whole(0) {}
    Arg(const char* text) : kind(TEXT), object(text) {}
    template <class T> requires(__is_enum(T)) Arg(T value) : kind(SIGNED), whole(int64_t(value)) {}
    template <class T> requires(__is_class(T)) Arg(const T& value) : kind(OBJECT), object(&value), write(one<T>) {}
    template <class T, size_t N>
    Arg(const T (&items)[N]) : kind(OBJECT), object(items), count(N), pitch(sizeof(T)), write(item<T>) {}
    template <class T> Arg(T* const& pointer) : kind(OBJECT), object((const void*)pointer), write(pointee<T>) {}

    template <class T> static void one(const void* value) {
        if constexpr (requires(const T& each) { each.npusim_put(); }) ((const T*)value)->npusim_put();
        else put_list("struct", {});
    }
    template <class T> static void item(const void* value) { put(*(const T*)value); }
    // A pointer to the kernel's own numbers is a mask of two words, or a short list.
    template <class T> static void pointee(const void* pointer) {
        if (put_pointer(pointer, name_of<T>)) return;
        if constexpr (requires(T* each) { each->npusim_put(); }) one<T>(pointer);
        else if constexpr (requires(T* each) { *each << 1; }) put(*(const T(*)[sizeof(T) == 8 ? 2 : 4])pointer);
        else put_list("struct", {});
    }
};
inline constexpr Arg absent(Arg::ABSENT);

void send(const char* call, Site site, Args templates, Args args);
uint64_t ask(const char* call, Site site, Args templates, Args args);
void failed(const char* condition, Site site = Site());

// The Scalar unit's accesses. `lend` gives a place to read or write as `ref`, as plain pointers are.
uint64_t load(const Ref& ref, Site site);
void store(const Ref& ref, const void* value, size_t bytes, Site site);
void* lend(const Ref& ref, Site site);
uint64_t base_of(int space);

// What a call returns that is declared only so that it can be refused.
struct Unknown {
    template <class T> operator T() const { return T(); }
};

struct Launch {
    int64_t block, blocks, sub_block, sub_blocks;
    uint8_t* workspace;
};
extern Launch launch;

struct Slot {
    Home home;
    int space, tag;
    bool taken;
    int ready_event, ready_id, free_event, free_id;  // an id is -1 once its wait is issued
    Slot* next;
    uint32_t turn;  // how often it was given out or freed
};

struct Pool {
    uint32_t top[SPACES];
    uint32_t start, bytes;  // of a TBufPool
    int count;
    Slot* slots;
};

struct Queue {
    int space, depth, ready_event, free_event;
    Slot* slots = nullptr;
    int count = 0, cursor = 0, length = 0;
    Slot* entries[64] = {};
    Site overfull{nullptr, 0};
};

Slot* init_buffer(Pool& pool, int space, int count, uint32_t bytes, const uint32_t* addresses, Site site);
void init_pool(Pool& parent, Pool& pool, int space, uint32_t bytes, const Pool* shared, Site site);
void open_pipe(Pool& pool, Site site);
void reset_pool(Pool& pool, bool is_pipe, Site site);
void close_pipe(Pool& pool, bool barrier, Site site);
Slot* alloc_tensor(Queue& queue, Site site);
void enque(Queue& queue, Slot* slot, int event, Site site);
Slot* deque(Queue& queue, Slot* slot, Site site);
void free_tensor(Queue& queue, Slot* slot, Site site);
void use(const Slot* slot, uint32_t turn);
void free_events(Queue& queue, Site site);
int event_id(int event, bool take, Site site);
void release_id(int event, int id);

// The driver's side: the entry's parameters are described to Python, which answers with their bytes.
void read_argument(void* bytes, size_t size);
void describe();
void run();

template <class T> struct Parameter {
    alignas(T) unsigned char bytes[sizeof(T)];
    Parameter() { read_argument(bytes, sizeof(T)); }
    static void describe() { send("value", Site(), {}, {name_of<T>, sizeof(T)}); }
};
template <class T> struct Parameter<T*> : Parameter<uint64_t> {
    static void describe() { send("pointer", Site(), {}, {name_of<T>, sizeof(T*)}); }
};
template <class... P> void describe_entry(void (*)(P...)) { (Parameter<typename Bare<P>::type>::describe(), ...); }
template <class... P> struct Caller {
    Caller(void (*entry)(P...), Parameter<typename Bare<P>::type>... given) {
        entry(*(typename Bare<P>::type*)given.bytes...);
    }
};
// Braces evaluate from left to right.
template <class... P> void run_entry(void (*entry)(P...)) { Caller<P...>{entry, Parameter<typename Bare<P>::type>()...}; }

template <class T> struct Element { using type = T; };
template <class T, size_t N> struct Element<T[N]> : Element<T> {};
template <class T> void describe_field(const void* whole, const T& field) {
    send("field", Site(), {}, {name_of<typename Element<T>::type>, (const char*)&field - (const char*)whole, sizeof(T)});
}

struct Extents { uint32_t values[8]; };
template <class... Keys> constexpr bool is_among(uint64_t key, Keys... keys) { return ((key == keys) || ...); }

}  // namespace npusim
