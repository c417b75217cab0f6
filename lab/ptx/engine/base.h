// What the engine needs of a standard library. Its compiler comes without one.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;
using f32 = float;
using f64 = double;
using size_t = decltype(sizeof 0);

extern "C" void* calloc(size_t count, size_t size);
extern "C" void free(void* memory);
inline void* operator new(size_t, void* place) { return place; }

constexpr u32 ALL_LANES = ~0u;

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class To, class From> To as(From value) { return __builtin_bit_cast(To, value); }
template <class T> T* zeros(u64 count) { return (T*)calloc(count + 1, sizeof(T)); }

inline void copy(void* to, const void* from, u64 bytes) { __builtin_memcpy(to, from, bytes); }
inline void fill(void* to, u8 value, u64 bytes) { __builtin_memset(to, value, bytes); }
inline u32 count_of(u64 lanes) { return __builtin_popcountll(lanes); }
inline u32 first_of(u64 lanes) { return __builtin_ctzll(lanes); }

inline bool equal(const u8* a, const u8* b, u32 bytes) {
    for (u32 n = 0; n < bytes; n++)
        if (a[n] != b[n]) return false;
    return true;
}

#define FOR_LANES(lane, lanes) for (u32 rest = (lanes), lane; rest && (lane = first_of(rest), true); rest &= rest - 1)

// A bit for each of 32 words whose top bit is set.
inline u32 packed(const u32* words) {
    using Words = s32 __attribute__((ext_vector_type(32)));
    using Bits = bool __attribute__((ext_vector_type(32)));
    Words all;
    copy(&all, words, sizeof all);
    return as<u32>(__builtin_convertvector(all < 0, Bits));
}

// A growing array of plain data. New items are zero.
template <class T> struct List {
    T* items = nullptr;
    u64 size = 0, capacity = 0;

    ~List() { free(items); }
    T& operator[](u64 at) const { return items[at]; }
    T* begin() const { return items; }
    T* end() const { return items + size; }
    T& last() const { return items[size - 1]; }

    void push(T item) {
        reserve(size + 1);
        items[size++] = item;
    }

    // The item at a position, which may be past the end.
    T& grown_to(u64 at) {
        if (at >= size) {
            reserve(at + 1);
            fill(items + size, 0, (at + 1 - size) * sizeof(T));
            size = at + 1;
        }
        return items[at];
    }

    void reserve(u64 wanted) {
        if (wanted <= capacity) return;
        T* old = items;
        capacity = max(wanted, 2 * capacity);
        items = zeros<T>(capacity);
        if (old) copy(items, old, size * sizeof(T));
        free(old);
    }
};

// A hash table from keys other than zero to numbers, which start at zero.
struct Table {
    struct Entry {
        u64 key;
        u32 value;
    };
    Entry* entries = nullptr;
    u64 size = 0, capacity = 0;

    ~Table() { free(entries); }
    u32 get(u64 key) const { return capacity ? find(key).value : 0; }

    u32& operator[](u64 key) {
        if (2 * size >= capacity) grow();
        Entry& entry = find(key);
        size += !entry.key;
        entry.key = key;
        return entry.value;
    }

    void clear() {
        free(entries);
        entries = nullptr;
        size = capacity = 0;
    }

  private:
    Entry& find(u64 key) const {
        u64 at = key * 0x9E3779B97F4A7C15 >> 32;
        while (entries[at &= capacity - 1].key && entries[at].key != key) at++;
        return entries[at];
    }

    void grow() {
        Entry* old = entries;
        u64 old_capacity = capacity;
        capacity = max<u64>(64, 2 * capacity);
        entries = zeros<Entry>(capacity);
        for (u64 at = 0; at < old_capacity; at++)
            if (old[at].key) find(old[at].key) = old[at];
        free(old);
    }
};
