import pytest

import rowdelta
from rowdelta.cli.demo import ratings

LINES = [["7", "31", "2.5", "300"], ["8", "10", "4", "100"], ["7", "10", "5.0", "200"]]


@pytest.mark.parametrize("separator", [",", "\t", ";", "::"])
@pytest.mark.parametrize("header", [[], [["userId", "movieId", "rating", "timestamp"]]])
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("cp1252", "\r")]
)
def test_ratings_as_people_have_them(separator, header, encoding, newline, tmp_path):
    lines = ["", *(separator.join(fields) for fields in header + LINES), " ", ""]
    (tmp_path / "r").write_bytes(newline.join(lines).encode(encoding))
    columns = [column.tolist() for column in ratings.read(str(tmp_path / "r"))]
    assert columns == [[8, 7, 7], [10, 10, 31], [4, 5, 2.5]]


def test_a_header_gives_the_order_of_the_columns(tmp_path):
    (tmp_path / "r").write_text(
        'Date;Rating;"Item ID";user_id\n2020-01-02;3,5;1;2\n2020-01-01;4;5;6\n'
    )
    assert [c.tolist() for c in ratings.read(str(tmp_path / "r"))] == [[6, 2], [5, 1], [4, 3.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3,4\n\n1,2,3\n", "line 3: expected 4 fields, found 3"),
        ("1,x,3,4\n", "line 1: the item id 'x'"),
        ("1,2,3,4\n1,2,nan,4\n", "line 2: the rating 'nan'"),
        ("1;1.000;3;4\n", "line 1: the item id '1.000'"),
        ("1,2,3,01/02/2024\n", "line 1: the time"),
        ("movieId,title,genres\n", "line 1: .* no column named user or rating"),
        ("user,item,rating\n", "no ratings"),
        ("Films\nmovieId,title,genres\n1,Up,Family\n", "line 2: .* no column named user"),
        ("1,2\n1,2,3\n", "line 1: expected user, item and rating"),
        ("1,2,3\nuser,item,rating\n1,2,3\n", "line 2: the user id 'user'"),
        ("user,item,rating,time\n1,2,3,\n1,2,3,4\n", "line 2: expected 4 fields, found 3"),
        ("user,item,rating,note\n1,2,3,a,b\n", "line 2: expected 4 fields, found 5"),
        ('user,item,rating,note\n1,2,3,"a\nb"\n1,x,3\n', "line 4: the item id 'x'"),
        ('user,item,rating,note\n1,2,3,a\n1,2,3,"open\n4,5,6,b\n', "line 3: check its quotes"),
        ('user,item,rating,note\n1,2,3,"open\n4,5,6,"b"\n', "line 2: check its quotes"),
        ("Title\n" * 21 + "user,item,rating\n1,2,3\n", "line 1: expected user"),
    ],
)
def test_a_bad_line_is_reported_by_number(text, message, tmp_path):
    (tmp_path / "r").write_text(text)
    with pytest.raises(rowdelta.FormatError, match=message):
        ratings.read(str(tmp_path / "r"))


@pytest.mark.parametrize(
    "text",
    [
        "Ratings\nuser,item,rating\n1,2,3\n4,5,1.5\n",
        "Ratings, all users, 2024\nM\xe4rz;;\n,,\nuser,item,rating\n1,2,3\n4,5,1.5\n",
        "Ratings, 2024;;\nuser;item;rating\n1;2;3\n4;5;1,5\n",
        "Ratings of 2024,,\n1,2,3\n4,5,1.5\n",
        "user,item,rating,\n1,2,3,\n4,5,1.5,\n",
        "user,item,rating,note\n1,2,3,\n4,5,1.5,\n",
        "user,item,rating,note\n1,2,3,\n4,5,1.5,s\xfc\xdf\n",
        "user,item,rating,timestamp\n1,2,3,\n4,5,1.5,\n",
        "1,2,3,\n4,5,1.5,\n",
        'user,item,rating,note\n1,2,3,"seen twice:\n7,8,2,again"\n4,5,1.5,"a\n\n# b"\n',
        'note;user;item;rating\n"a\n7;8;9;2\n";1;2;3\n"#2";4;5;1,5\n',
        '"Ratings" of 2024\n"user" , "item" , "rating" \n"1" , "2" , "3"\n# c\n4,5,1.5\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_titles_quotes_and_empty_last_columns(text, encoding, tmp_path):
    (tmp_path / "r").write_text(text, encoding)
    assert [c.tolist() for c in ratings.read(str(tmp_path / "r"))] == [[1, 4], [2, 5], [3, 1.5]]


@pytest.mark.parametrize("header", ["", "user,item,rating\n"])
def test_utf_16_must_be_asked_for(header, tmp_path):
    (path := tmp_path / "r").write_text(f"{header}1,2,3\n", "utf-16")
    with pytest.raises(rowdelta.FormatError, match="not UTF-8, pass --encoding"):
        ratings.read(str(path))
    assert [c.tolist() for c in ratings.read(str(path), "utf-16")] == [[1], [2], [3]]
    with pytest.raises(rowdelta.ArgumentError, match="'utf-17' is not a text encoding"):
        ratings.read(str(path), "utf-17")
