/* MPI ranks write interleaved, unaligned records of one file, and read their neighbour's. */

#include <assert.h>
#include <mpi.h>
#include <string.h>

enum { RECORD_BYTES = 47008, RECORDS = 32 };

static char written[RECORDS][RECORD_BYTES], found[RECORDS][RECORD_BYTES];

static void fill(int rank, int round) {
    for (int record = 0; record < RECORDS; record++)
        memset(written[record], 1 + rank * RECORDS + record + round, RECORD_BYTES);
}

/* Shows only the records of one rank. */
static void view(MPI_File file, int rank, int ranks) {
    MPI_Datatype records;
    MPI_Type_vector(RECORDS, RECORD_BYTES, ranks * RECORD_BYTES, MPI_BYTE, &records);
    MPI_Type_commit(&records);
    MPI_File_set_view(file, rank * RECORD_BYTES, MPI_BYTE, records, "native", MPI_INFO_NULL);
    MPI_Type_free(&records);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_File file;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    MPI_File_open(MPI_COMM_WORLD, "shared", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);

    /* First a collective write; then independent ones, which rewrite whole spans under locks. */
    for (int round = 0; round < 2; round++) {
        fill(rank, round);
        view(file, rank, ranks);
        (round == 0 ? MPI_File_write_all : MPI_File_write)(file, written, sizeof written, MPI_BYTE,
                                                           MPI_STATUS_IGNORE);
        MPI_File_sync(file);
        MPI_Barrier(MPI_COMM_WORLD);
        MPI_File_sync(file);

        int neighbour = (rank + 1) % ranks;
        fill(neighbour, round);
        view(file, neighbour, ranks);
        MPI_File_read(file, found, sizeof found, MPI_BYTE, MPI_STATUS_IGNORE);
        assert(memcmp(found, written, sizeof found) == 0);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_File_close(&file);
    return MPI_Finalize();
}
